"""Tables of numbers for a model that takes tensors: a column per feature, or one per input."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from photofinish.datasets import tables
from photofinish.datasets.array_names import LABEL_NAMES, roles_of
from photofinish.datasets.arrays import check_input
from photofinish.datasets.number_cells import decimal_mark, is_missing, is_number, parse_number
from photofinish.datasets.preprocessing import Input
from photofinish.datasets.records import DELIMITED, Record, Table, records
from photofinish.datasets.source import Source, spool, unused_note
from photofinish.datasets.text_files import suffix_of
from photofinish.errors import InputError

# The first rows decide which columns hold numbers, and what a comma in one means.
SAMPLED_ROWS = 1000
MAX_NAMED_COLUMNS = 12
ROW_NUMBERS = re.compile(r"id|idx|index|unnamed: \d+", re.IGNORECASE)

Row = tuple[str, list[Any]]


@dataclass(frozen=True)
class _Opened:
    """A table whose `first` rows have been read. `rows` yields those again, and then the rest."""

    header: list[str]
    first: list[list[Any]]
    rows: Iterator[Row]
    unreadable: list[str]
    has_header: bool

    def values(self, place: int) -> list[Any]:
        cells = (row[place] for row in self.first)
        return [cell for cell in cells if not is_missing(cell)]

    def holds_lists(self, place: int) -> bool:
        return any(isinstance(cell, list) for cell in self.values(place))

    def holds_numbers(self, place: int) -> bool:
        return any(map(is_number, self.values(place)))


def holds_numbers(table: Table, label_column: str | None) -> bool:
    """Tells whether most columns, apart from labels and row numbers, hold numbers or arrays."""
    opened = _open(table, label_column)
    labels = tables.find_columns(opened.header, [label_column or "", *tables.LABEL_COLUMNS])
    places = [
        place
        for place, cell in enumerate(opened.header)
        if place not in labels and not tables.ROW_NUMBERS.fullmatch(cell)
    ]
    if any(map(opened.holds_lists, places)):
        return True
    return 2 * sum(map(opened.holds_numbers, places)) > len(places)


def read_numbers(
    table: Table, name: str, inputs: Sequence[Input], scratch: Path, label_column: str | None
) -> Source:
    path, opened = table.path, _open(table, label_column)
    header, unreadable = opened.header, opened.unreadable
    if not opened.first:
        raise tables.no_examples(path)
    label = _label_place(path, header, inputs, label_column)
    columns = _input_columns(path, opened, inputs, label)
    used = [place for places in columns.values() for place in places]
    mark = decimal_mark(cell for place in used for cell in opened.values(place))
    notes = (
        [] if opened.has_header else [f"{path.name} has no header, so its columns are numbered."]
    )
    if label is not None and not _are_classes(opened.values(label)):
        notes.append(
            f"{header[label]} in {path.name} is not used: it is not one class per example."
        )
        classes = None
    else:
        classes = label
    readers = [_InputReader(path, opened, each, places, mark) for each, places in columns.items()]
    labels: list[str] = []

    def items() -> Iterator[dict[str, np.ndarray]]:
        for where, cells in opened.rows:
            item = {reader.name: reader.read(where, cells) for reader in readers}
            if classes is not None and str(cells[classes]).lower() in ("", "nan"):
                unreadable.append(f"{where}: it has no label")
            elif any(np.isnan(array).any() for array in item.values()):
                unreadable.append(f"{where}: a number is missing")
            else:
                if classes is not None:
                    labels.append(str(cells[classes]))
                yield item

    spooled = spool(items(), scratch)
    for each, places in columns.items():
        notes.append(f"The model takes {each.name!r} from {_listed(header, places)}.")
    unused = [
        tables.column_name(header, place)
        for place in range(len(header))
        if place not in (*used, label) and (header[place] or opened.values(place))
    ]
    notes += unused_note("columns", unused, path.name, labelled=label is not None)
    return Source(name, spooled, labels or None, unreadable, notes)


class _InputReader:
    """Reads one input from each row. All rows must have the first one's shape."""

    def __init__(
        self, path: Path, opened: _Opened, wanted: Input, places: list[int], mark: str | None
    ) -> None:
        self.name, self._wanted, self._places, self._mark = wanted.name, wanted, places, mark
        self._path, self._header = path, opened.header
        self._columns = _listed(opened.header, places)
        self._lists = opened.holds_lists(places[0])
        self._shape: tuple[int, ...] | None = None
        if wanted.dtype:
            self._integers = "float" not in wanted.dtype
        else:
            self._integers = self._lists and all(map(_all_integers, opened.values(places[0])))

    def read(self, where: str, cells: list[Any]) -> np.ndarray:
        """A missing value is NaN."""
        if self._lists:
            array = self._from_list(where, cells[self._places[0]])
        else:
            array = np.array([self._number(where, place, cells[place]) for place in self._places])
            if self._wanted.shape == () and len(array) == 1:
                array = array.reshape(())
        if np.isnan(array).any():
            return array
        if self._integers:
            if (array != array.round()).any():
                raise InputError(
                    f"{where}, has a fraction in {self._columns}, and {self.name} takes integers; "
                    "save the inputs as they are after preprocessing"
                )
            array = array.astype(np.int64)
        if self._shape is None:
            check_input(self._path, self._columns, array[None], self._wanted)
            self._shape = array.shape
        if array.shape != self._shape:
            raise InputError(
                f"{where}, has shape {array.shape} in {self._columns}, and earlier rows have "
                f"{self._shape}; pad all to one size"
            )
        return array

    def _from_list(self, where: str, cell: Any) -> np.ndarray:
        try:
            return np.array(cell or math.nan, np.float64)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"{where}, has no array of numbers in {self._header[self._places[0]]}; "
                "give lists of numbers, all of one length"
            ) from error

    def _number(self, where: str, place: int, cell: Any) -> float:
        try:
            return parse_number(cell, self._mark)
        except ValueError:
            raise InputError(
                f"{where}, has {str(cell)[:30]!r} in {tables.column_name(self._header, place)}; "
                "write all numbers as in 1234.5, with no unit or thousands separator"
            ) from None


def _open(table: Table, label_column: str | None) -> _Opened:
    names = [label_column] if label_column else [*itertools.chain(*LABEL_NAMES)]

    def likeness_to_header(cells: Sequence[str]) -> int:
        if any(";" in cell or "\t" in cell for cell in cells) or sum(map(bool, cells)) < 2:
            return 0
        named = tables.find_columns(cells, [name for name in names if not name.isdecimal()])
        return 2 if named else 1

    found: Iterator[Record] = records(table, likeness_to_header)
    number, top = next(found)
    header = [tables.plain_cell(cell) for cell in top]
    delimited = not table.shards and suffix_of(table.path) in DELIMITED
    if delimited and len(header) == 1 and all(map(is_number, header[0].split())):
        # `numpy.savetxt` separates by spaces.
        header = header[0].split()
        found = ((line, " ".join(row).split()) for line, row in found)
    has_header = not delimited or likeness_to_header(header) == 2 or _are_names(header)
    named = has_header and not all(map(is_number, header))
    if not has_header:
        found = itertools.chain([(number, header)], found)
        header = [str(place + 1) for place in range(len(header))]
    unreadable: list[str] = []
    rows = tables.rows_of(table.path, header, found, unreadable, skip_header=named)
    first = list(itertools.islice(rows, SAMPLED_ROWS))
    cells = [row for _, row in first]
    return _Opened(header, cells, itertools.chain(first, rows), unreadable, has_header)


def _are_names(cells: Sequence[str]) -> bool:
    """Tells a header from a row of numbers. pandas names columns 0, 1, 2 and so on."""
    numbers = [cell for cell in cells if is_number(cell)]
    counted = numbers == [str(index) for index in range(len(numbers))]
    return counted or 2 * len(numbers) < sum(map(bool, cells))


def _label_place(
    path: Path, header: list[str], inputs: Sequence[Input], label_column: str | None
) -> int | None:
    if label_column:
        if (place := tables.only_column(path, header, [label_column], "label")) is None:
            raise tables.no_column(path, header, [label_column], "label")
        return place
    taken = {each.name.casefold() for each in inputs}
    if len(tables.find_columns(header, ["x", "z"])) == 2:
        taken.add("y")
    for group in (tables.LABEL_COLUMNS, ("y",), LABEL_NAMES[1]):
        names = [name for name in group if name not in taken]
        if (place := tables.only_column(path, header, names, "label")) is not None:
            return place
    return None


def _input_columns(
    path: Path, opened: _Opened, inputs: Sequence[Input], label: int | None
) -> dict[Input, list[int]]:
    """Columns of lists, and those of a model with several inputs, go by name. Others are joined."""
    header = opened.header
    others = [place for place in range(len(header)) if place != label]
    lists = [place for place in others if opened.holds_lists(place)]
    if lists or sum(not each.optional for each in inputs) > 1:
        own = tables.find_columns(header, [each.name for each in inputs])
        keys = {header[place]: place for place in others if place in (*lists, *own) or not lists}
        roles = roles_of(path, dict.fromkeys(keys, 2), inputs, None)
        return {
            each: [keys[roles.inputs[each.name]]] for each in inputs if each.name in roles.inputs
        }
    places = [
        place
        for place in others
        if header[place]
        and not ROW_NUMBERS.fullmatch(header[place])
        and opened.holds_numbers(place)
    ]
    if not places:
        raise InputError(
            f"{path} has no column of numbers in {[cell[:30] for cell in header[:10]]}, and the "
            "model takes tensors; give a column for each feature, or an .npz file"
        )
    if not inputs[0].takes((len(places),)) and (inputs[0].shape, len(places)) != ((), 1):
        raise InputError(
            f"{path} has numbers in {_listed(header, places)}, and the model takes the shape "
            f"{inputs[0].shape}; keep a column for each of its features, and name the labels with "
            "--label-column, or give an .npz file"
        )
    return {inputs[0]: places}


def _all_integers(cell: Any) -> bool:
    return all(map(_all_integers, cell)) if isinstance(cell, list) else isinstance(cell, int)


def _are_classes(cells: Sequence[Any]) -> bool:
    """Lists and fractions are the targets of other tasks than classification."""
    if not cells or not all(isinstance(cell, str) for cell in cells):
        return False
    numbers = (cell.replace(",", ".") for cell in cells)
    pattern = r"-?\d*\.?\d+([eE][-+]?\d+)?"
    return all(float(cell).is_integer() for cell in numbers if re.fullmatch(pattern, cell))


def _listed(header: Sequence[str], places: Sequence[int]) -> str:
    names = [header[place] for place in places]
    if len(names) > MAX_NAMED_COLUMNS:
        names = [*names[: MAX_NAMED_COLUMNS - 1], "…", names[-1]]
    return (
        f"the column {names[0]}"
        if len(names) == 1
        else f"{len(places)} columns ({', '.join(names)})"
    )
