"""Reads tables of numbers for a model that takes tensors, with a column per feature or input."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from photofinish.datasets import tables
from photofinish.datasets.arrays import LABEL_NAMES, check_input, roles_of
from photofinish.datasets.preprocessing import Input
from photofinish.datasets.records import DELIMITED, Record, Table, records
from photofinish.datasets.source import Source, Targets, spool, unused_note
from photofinish.datasets.text_files import suffix_of
from photofinish.errors import InputError

# The first rows decide which columns hold numbers, and what a comma in one means.
SAMPLED_ROWS = 1000
MAX_NAMED_COLUMNS = 12
ROW_NUMBERS = re.compile(r"id|idx|index|unnamed: \d+", re.IGNORECASE)

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "?"}
BOOLEANS = {"false": 0.0, "true": 1.0}
# This matches a number in any spelling, even one with a unit, which `parse_number` refuses.
NUMBER_LIKE = re.compile(r"[-+\u2212($€£'\s]*[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[-%)$€£\s]*")
AMBIGUOUS = re.compile(r"[-+\u2212(]?[1-9]\d{0,2}[.,]\d{3}\)?")
FRACTION = re.compile(r"(?P<whole>.*)(?P<mark>[.,])\d+([eE][-+]?\d+)?\)?")
GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<separator>[.,'\u2019\s])\d{3}((?P=separator)\d{3})*(?!\d)"
)

Row = tuple[str, list[Any]]


@dataclass(frozen=True)
class _OpenTable:
    """A table whose `first` rows have been read. `rows` yields those again, and then the rest."""

    header: list[str]
    first: list[list[Any]]
    rows: Iterator[Row]
    unreadable: list[str]
    has_header: bool

    def values(self, column: int) -> list[Any]:
        cells = (row[column] for row in self.first)
        return [cell for cell in cells if not is_missing(cell)]

    def holds_lists(self, column: int) -> bool:
        return any(isinstance(cell, list) for cell in self.values(column))

    def holds_numbers(self, column: int) -> bool:
        return any(map(is_number, self.values(column)))


def holds_numbers(table: Table, label_column: str | None) -> bool:
    """Return whether most columns, apart from labels and row numbers, hold numbers or arrays."""
    opened = _open(table, label_column)
    labels = tables.find_columns(opened.header, [label_column or "", *tables.LABEL_COLUMNS])
    indices = [
        column
        for column, cell in enumerate(opened.header)
        if column not in labels and not tables.ROW_NUMBERS.fullmatch(cell)
    ]
    if any(map(opened.holds_lists, indices)):
        return True
    return 2 * sum(map(opened.holds_numbers, indices)) > len(indices)


def read_numbers(
    table: Table, name: str, inputs: Sequence[Input], scratch: Path, label_column: str | None
) -> Source:
    path, opened = table.path, _open(table, label_column)
    header, unreadable = opened.header, opened.unreadable
    if not opened.first:
        raise tables.no_examples(path)
    label = _label_index(path, header, inputs, label_column)
    columns = _input_columns(path, opened, inputs, label)
    used = [column for indices in columns.values() for column in indices]
    mark = decimal_mark(cell for column in used for cell in opened.values(column))
    notes = (
        [] if opened.has_header else [f"{path.name} has no header, so its columns are numbered."]
    )
    if label is not None and not _are_classes(opened.values(label)):
        notes.append(
            f"{header[label]} in {path.name} is not used: it is not one class per example."
        )
        classes, unused_labels = None, notes[-1]
        label_mark = mark or decimal_mark(opened.values(label))
    else:
        classes, unused_labels, label_mark = label, "", None
    readers = [_InputReader(path, opened, each, indices, mark) for each, indices in columns.items()]
    labels: list[str] = []
    values: list[Any] = []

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
                elif label is not None:
                    values.append(_target(cells[label], label_mark))
                yield item

    spooled = spool(items(), scratch)
    for each, indices in columns.items():
        notes.append(f"The model takes {each.name!r} from {_listed(header, indices)}.")
    unused = [
        tables.column_name(header, column)
        for column in range(len(header))
        if column not in (*used, label) and (header[column] or opened.values(column))
    ]
    notes += unused_note("columns", unused, path.name, labelled=label is not None)
    targets = Targets(values, unused_labels) if values else None
    return Source(name, spooled, labels or None, unreadable, notes, targets=targets)


def _target(cell: Any, mark: str | None) -> np.ndarray:
    """Read a label that is a number or a list of numbers. Anything else becomes NaN."""
    try:
        return np.array(cell if isinstance(cell, list) else parse_number(cell, mark), np.float64)
    except (ValueError, TypeError):
        return np.array(math.nan)


class _InputReader:
    """Reads one input from each row. All rows must have the first one's shape."""

    def __init__(
        self, path: Path, opened: _OpenTable, wanted: Input, indices: list[int], mark: str | None
    ) -> None:
        self.name, self._wanted, self._indices, self._mark = wanted.name, wanted, indices, mark
        self._path, self._header = path, opened.header
        self._columns = _listed(opened.header, indices)
        self._lists = opened.holds_lists(indices[0])
        self._shape: tuple[int, ...] | None = None
        if wanted.dtype:
            self._integers = "float" not in wanted.dtype
        else:
            self._integers = self._lists and all(map(_all_integers, opened.values(indices[0])))

    def read(self, where: str, cells: list[Any]) -> np.ndarray:
        """Return this input's array for one row, with NaN for a missing value."""
        if self._lists:
            array = self._from_list(where, cells[self._indices[0]])
        else:
            array = np.array(
                [self._number(where, column, cells[column]) for column in self._indices]
            )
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
                f"{where}, has no array of numbers in {self._header[self._indices[0]]}; "
                "give lists of numbers, all of one length"
            ) from error

    def _number(self, where: str, column: int, cell: Any) -> float:
        try:
            return parse_number(cell, self._mark)
        except ValueError:
            raise InputError(
                f"{where}, has {str(cell)[:30]!r} in {tables.column_name(self._header, column)}; "
                "write all numbers as in 1234.5, with no unit or thousands separator"
            ) from None


def _open(table: Table, label_column: str | None) -> _OpenTable:
    names = [label_column] if label_column else [*itertools.chain(*LABEL_NAMES)]

    def header_score(cells: Sequence[str]) -> int:
        if any(";" in cell or "\t" in cell for cell in cells) or sum(map(bool, cells)) < 2:
            return 0
        named = tables.find_columns(cells, [name for name in names if not name.isdecimal()])
        return 2 if named else 1

    found: Iterator[Record] = records(table, header_score)
    number, top = next(found)
    header = [tables.plain_cell(cell) for cell in top]
    delimited = not table.shards and suffix_of(table.path) in DELIMITED
    if delimited and len(header) == 1 and all(map(is_number, header[0].split())):
        # `numpy.savetxt` separates by spaces.
        header = header[0].split()
        found = ((line, " ".join(row).split()) for line, row in found)
    has_header = not delimited or header_score(header) == 2 or _are_names(header)
    named = has_header and not all(map(is_number, header))
    if not has_header:
        found = itertools.chain([(number, header)], found)
        header = [str(column + 1) for column in range(len(header))]
    unreadable: list[str] = []
    rows = tables.rows_of(table.path, header, found, unreadable, skip_header=named)
    first = list(itertools.islice(rows, SAMPLED_ROWS))
    cells = [row for _, row in first]
    return _OpenTable(header, cells, itertools.chain(first, rows), unreadable, has_header)


def _are_names(cells: Sequence[str]) -> bool:
    """Return whether the cells are a header and not a row of numbers.

    pandas names its columns 0, 1, 2 and so on.
    """
    numbers = [cell for cell in cells if is_number(cell)]
    counted = numbers == [str(index) for index in range(len(numbers))]
    return counted or 2 * len(numbers) < sum(map(bool, cells))


def _label_index(
    path: Path, header: list[str], inputs: Sequence[Input], label_column: str | None
) -> int | None:
    if label_column:
        if (column := tables.only_column(path, header, [label_column], "label")) is None:
            raise tables.no_column(path, header, [label_column], "label")
        return column
    taken = {each.name.casefold() for each in inputs}
    if len(tables.find_columns(header, ["x", "z"])) == 2:
        taken.add("y")
    for group in (tables.LABEL_COLUMNS, ("y",), LABEL_NAMES[1]):
        names = [name for name in group if name not in taken]
        if (column := tables.only_column(path, header, names, "label")) is not None:
            return column
    return None


def _input_columns(
    path: Path, opened: _OpenTable, inputs: Sequence[Input], label: int | None
) -> dict[Input, list[int]]:
    """Return the indices of the columns that feed each input.

    Columns are matched by name if they hold lists or if the model has several inputs. Otherwise all
    columns of numbers are joined into one input.
    """
    header = opened.header
    others = [column for column in range(len(header)) if column != label]
    lists = [column for column in others if opened.holds_lists(column)]
    if lists or sum(not each.optional for each in inputs) > 1:
        own = tables.find_columns(header, [each.name for each in inputs])
        keys = {
            header[column]: column for column in others if column in (*lists, *own) or not lists
        }
        roles = roles_of(path, dict.fromkeys(keys, 2), inputs, None)
        return {
            each: [keys[roles.inputs[each.name]]] for each in inputs if each.name in roles.inputs
        }
    indices = [
        column
        for column in others
        if header[column]
        and not ROW_NUMBERS.fullmatch(header[column])
        and opened.holds_numbers(column)
    ]
    if not indices:
        raise InputError(
            f"{path} has no column of numbers in {[cell[:30] for cell in header[:10]]}, and the "
            "model takes tensors; give a column for each feature, or an .npz file"
        )
    if not inputs[0].takes((len(indices),)) and (inputs[0].shape, len(indices)) != ((), 1):
        raise InputError(
            f"{path} has numbers in {_listed(header, indices)}, and the model takes the shape "
            f"{inputs[0].shape}; keep a column for each of its features, and name the labels with "
            "--label-column, or give an .npz file"
        )
    return {inputs[0]: indices}


def _all_integers(cell: Any) -> bool:
    return all(map(_all_integers, cell)) if isinstance(cell, list) else isinstance(cell, int)


def _are_classes(cells: Sequence[Any]) -> bool:
    """Return whether the cells are classes. Lists and fractions are the targets of other tasks."""
    if not cells or not all(isinstance(cell, str) for cell in cells):
        return False
    numbers = (cell.replace(",", ".") for cell in cells)
    pattern = r"-?\d*\.?\d+([eE][-+]?\d+)?"
    return all(float(cell).is_integer() for cell in numbers if re.fullmatch(pattern, cell))


def _listed(header: Sequence[str], indices: Sequence[int]) -> str:
    names = [header[column] for column in indices]
    if len(names) > MAX_NAMED_COLUMNS:
        names = [*names[: MAX_NAMED_COLUMNS - 1], "…", names[-1]]
    return (
        f"the column {names[0]}"
        if len(names) == 1
        else f"{len(indices)} columns ({', '.join(names)})"
    )


def is_missing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lower() in MISSING


def is_number(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.lower() in BOOLEANS or NUMBER_LIKE.fullmatch(cell))


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """Return the decimal mark that cells such as 0,5 or 1,234.5 show. 1,234 alone is ambiguous."""
    numbers = (cell for cell in cells if is_number(cell) and not AMBIGUOUS.fullmatch(cell))
    fractions = filter(None, map(FRACTION.fullmatch, numbers))
    marks = {each["mark"] for each in fractions if each["mark"] not in each["whole"]}
    return marks.pop() if len(marks) == 1 else None


def parse_number(cell: Any, mark: str | None) -> float:
    """Parse a cell, or return NaN if it is missing.

    Without a decimal `mark`, a comma raises ValueError.
    """
    text = str(cell).lower()
    if text in MISSING or text in BOOLEANS:
        return BOOLEANS.get(text, math.nan)
    text = text.replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    grouped = GROUPED.match(text)
    if grouped and grouped["separator"] not in (mark or ".,"):
        text = grouped[0].replace(grouped["separator"], "") + text[grouped.end() :]
    # Swapping the two marks makes `float` refuse a stray point among decimal commas.
    return float(text.translate(str.maketrans(",.", ".,")) if mark == "," else text)
