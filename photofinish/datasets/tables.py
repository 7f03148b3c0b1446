"""Reads tables that have a column of texts or images, and perhaps a column of labels."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from photofinish.datasets.images import Encoded
from photofinish.datasets.records import Record, Table, records
from photofinish.datasets.source import Source, spool, unused_note
from photofinish.errors import InputError
from photofinish.interfaces import Task

ITEM_COLUMNS = {
    "text": ("text", "sentence", "review", "content", "comment"),
    "image": ("image", "img", "path", "file", "filename", "file_name", "filepath", "image_path"),
}
# The usual names of two columns that hold a pair of texts.
QUERY_COLUMNS = ("query", "question")
PASSAGE_COLUMNS = ("text", "passage", "document", "doc", "sentence", "context", "answer")
PAIR_COLUMNS = (
    (("premise",), ("hypothesis",)),
    (("sentence1", "sentence_1", "sentence_a"), ("sentence2", "sentence_2", "sentence_b")),
    (("text1", "text_1", "text_a", "question1"), ("text2", "text_2", "text_b", "question2")),
    (("text",), ("text_pair",)),
    (QUERY_COLUMNS, PASSAGE_COLUMNS),
)
LABEL_COLUMNS = ("label", "labels", "sentiment", "class", "target", "category")
ROW_NUMBERS = re.compile(r"|(.*[\W_])?(id|idx|index)|unnamed: \d+", re.IGNORECASE)


def read_table(
    path: Path,
    name: str,
    task: Task,
    scratch: Path,
    *,
    item_column: str | None = None,
    label_column: str | None = None,
    labelled: bool = True,
    encoding: str | None = None,
    shards: Sequence[Path] = (),
    pair: tuple[str, str] | None = None,
) -> Source:
    """Read a table. With `pair`, each item is the two texts in the columns of those names."""
    table, item_column = Table(path, encoding, shards), pair[0] if pair else item_column
    item_names = [item_column] if item_column else ITEM_COLUMNS[task]
    label_names = [label_column] if label_column else LABEL_COLUMNS
    found = records(table, counter_of([item_names, label_names]))
    header = [plain_cell(cell) for cell in next(found)[1]]
    item = only_column(path, header, item_names, task)
    label = only_column(path, header, label_names, "label") if labelled else None
    rest = {index for index, cell in enumerate(header) if not ROW_NUMBERS.fullmatch(cell)}
    second = only_column(path, header, pair[1:], task) if pair else None
    rest -= {item, second, *find_columns(header, label_names)}
    if item is None and not item_column and len(rest) == 1 and find_columns(header, label_names):
        item = rest.pop()
    if item is None:
        raise no_column(path, header, item_names, task)
    if labelled and label is None and (label_column or rest):
        raise no_column(path, header, label_names, "label")
    labels: list[str] = []
    unreadable: list[str] = []
    filled = {index for index, cell in enumerate(header) if cell}

    def items(column: int) -> Iterator[Any]:
        for where, cells in rows_of(path, header, found, unreadable):
            filled.update(index for index, cell in enumerate(cells) if cell)
            value = _image(cells[column], table.folder, where) if task == "image" else cells[column]
            parts = [value] if second is None else [value, cells[second]]
            if not all(e and (task != "text" or isinstance(e, str)) for e in parts):
                unreadable.append(f"{where}: it has no {task}")
            elif label is not None and not cells[label]:
                unreadable.append(f"{where}: it has no label")
            else:
                if label is not None:
                    labels.append(str(cells[label]))
                yield value if second is None else tuple(parts)

    spooled = spool(items(item), scratch)
    if not spooled and not unreadable:
        raise no_examples(path)
    unused = [column_name(header, index) for index in sorted(filled - {item, second, label})]
    notes = unused_note("columns", unused, path.name, labelled=True)
    if pair:
        notes.append(f"Each example is a pair of {' and '.join(pair)}; --text-column changes that.")
    return Source(name, spooled, labels or None, unreadable, notes)


def rows_of(
    path: Path,
    header: list[str],
    found: Iterable[Record],
    unreadable: list[str],
    skip_header: bool = True,
) -> Iterator[tuple[str, list[Any]]]:
    """Yield each row's location and its cells, and add broken rows to `unreadable`.

    With `skip_header`, a row that repeats the header is skipped.
    """
    for number, row in found:
        where = f"{path}, row {number}"
        if isinstance(row, str):
            unreadable.append(f"{where}: {row}")
            continue
        cells = [*map(plain_cell, row), *[""] * (len(header) - len(row))]
        if not any(cells) or (skip_header and cells == header):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{where}, has more cells than the header; "
                "put values that hold the separator in double quotes"
            )
        yield where, cells[: len(header)]


def header_of(table: Table) -> list[str]:
    names = [name for each in (*ITEM_COLUMNS.values(), LABEL_COLUMNS) for name in each]
    header = next(records(table, lambda cells: len(find_columns(cells, names))))[1]
    return [plain_cell(cell) for cell in header]


def pair_in(
    table: Table, text_column: str | None, classifies: bool = False
) -> tuple[str, str] | None:
    """Name the two columns that hold a pair of texts, if the table has such columns.

    `text_column` may name both, as in `question,passage`. If it names one, there is no pair.
    For a model that `classifies`, a query among other columns is only a fact about its text.
    """
    asked = [each.strip() for each in (text_column or "").split(",")]
    if text_column and len(asked) != 2:
        return None
    for sides in [([asked[0]], [asked[1]])] if text_column else PAIR_COLUMNS:
        header = header_with(table, sides)
        first, second = (find_columns(header, names) for names in sides)
        named = sum(not ROW_NUMBERS.fullmatch(cell) for cell in header)
        is_aside = classifies and sides[0] == QUERY_COLUMNS and named > 3
        if len(first) == len(second) == 1 and not is_aside:
            return header[first[0]], header[second[0]]
    return None


def header_with(table: Table, columns: Iterable[Sequence[str]]) -> list[str]:
    """Return the header that has most of these columns, each of which may go by several names."""
    return [plain_cell(cell) for cell in next(records(table, counter_of(columns)))[1]]


def counter_of(columns: Iterable[Sequence[str]]) -> Callable[[Sequence[str]], int]:
    wanted = list(columns)
    return lambda cells: sum(bool(find_columns(cells, names)) for names in wanted)


def holds_images(path: Path, encoding: str | None = None) -> bool:
    """Return whether the table has a column of images, and none of texts."""
    header = header_of(Table(path, encoding))
    images, texts = (find_columns(header, ITEM_COLUMNS[task]) for task in ("image", "text"))
    return bool(images) and not texts


def plain_cell(value: Any) -> Any:
    """Return a scalar as text, and a missing value as an empty string."""
    if isinstance(value, bytes | dict | list):
        return value or ""
    return "" if value is None or value != value else str(value).strip()


def column_name(header: Sequence[str], index: int) -> str:
    return header[index] or f"column {index + 1} (no name)"


def find_columns(header: Sequence[str], names: Sequence[str]) -> list[int]:
    wanted = {name.strip().casefold() for name in names}
    return [index for index, cell in enumerate(header) if cell.strip().casefold() in wanted]


def only_column(path: Path, header: Sequence[str], names: Sequence[str], kind: str) -> int | None:
    found = find_columns(header, names)
    if len(found) > 1:
        both = " and ".join(repr(header[index]) for index in found)
        raise InputError(f"{path} has columns {both}; choose with --{kind}-column, or rename one")
    return found[0] if found else None


def no_column(path: Path, header: Sequence[str], names: Sequence[str], kind: str) -> InputError:
    return InputError(
        f"{path} has no {kind} column ({', '.join(names)}) in its header "
        f"{[cell[:30] for cell in header[:10]]}; name the column with --{kind}-column"
    )


def no_examples(path: Path) -> InputError:
    return InputError(f"{path} has a header and no examples; add a row per example")


def _image(cell: Any, folder: Path, where: str) -> Path | Encoded | None:
    """Return the image in a cell, or None if it has none.

    A cell holds a path from the table's folder, a file's bytes, or a dictionary with either, as the
    Hub's datasets do.
    """
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return Encoded(where, cell)
    if not cell or not isinstance(cell, str):
        return None
    return folder / cell.replace("\\", "/")
