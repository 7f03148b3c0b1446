"""Tables: a column of texts or images and, where there is one, a column of labels."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from photofinish.datasets.images import Encoded
from photofinish.datasets.records import records
from photofinish.datasets.source import Source, spool
from photofinish.errors import InputError
from photofinish.interfaces import Task

ITEM_COLUMNS = {
    "text": ("text", "sentence", "review", "content", "comment"),
    "image": ("image", "img", "path", "file", "filename", "file_name", "filepath", "image_path"),
}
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
) -> Source:
    item_names = [item_column] if item_column else ITEM_COLUMNS[task]
    label_names = [label_column] if label_column else LABEL_COLUMNS
    rows = records(
        path, lambda cells: sum(bool(_find(cells, n)) for n in (item_names, label_names))
    )
    header = [_cell(cell) for cell in next(rows)[1]]
    item = _column(path, header, item_names, task)
    label = _column(path, header, label_names, "label") if labelled else None
    rest = {place for place, cell in enumerate(header) if not ROW_NUMBERS.fullmatch(cell)}
    rest -= {item, *_find(header, label_names)}
    if item is None and not item_column and len(rest) == 1 and _find(header, label_names):
        item = rest.pop()
    if item is None or (labelled and label is None and (label_column or rest)):
        kind, names = (task, item_names) if item is None else ("label", label_names)
        raise InputError(
            f"{path} has no {kind} column ({', '.join(names)}) in its header "
            f"{[cell[:30] for cell in header[:10]]}; name the column with --{kind}-column"
        )
    labels: list[str] = []
    unreadable: list[str] = []

    def items(column: int) -> Iterator[Any]:
        for number, found in rows:
            where = f"{path}, row {number}"
            if isinstance(found, str):
                unreadable.append(f"{where}: {found}")
                continue
            cells = [*map(_cell, found), *[""] * (len(header) - len(found))]
            if not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where}, has more cells than the header; "
                    "put texts that hold the separator in double quotes"
                )
            value = _image(cells[column], path, where) if task == "image" else cells[column]
            if not value or (task == "text" and not isinstance(value, str)):
                unreadable.append(f"{where}: it has no {task}")
            elif label is not None and not cells[label]:
                unreadable.append(f"{where}: it has no label")
            else:
                labels.extend([] if label is None else [str(cells[label])])
                yield value

    spooled = spool(items(item), scratch)
    if not spooled and not unreadable:
        raise InputError(f"{path} has a header and no examples; add a row per example")
    return Source(name, spooled, labels or None, unreadable)


def holds_images(path: Path) -> bool:
    """Whether the table names a column of images, and none of texts."""
    names = [name for each in (*ITEM_COLUMNS.values(), LABEL_COLUMNS) for name in each]
    header = list(next(records(path, lambda cells: len(_find(cells, names))))[1])
    return bool(_find(header, ITEM_COLUMNS["image"])) and not _find(header, ITEM_COLUMNS["text"])


def _cell(value: Any) -> Any:
    """Plain values as text, and missing ones as empty text."""
    if isinstance(value, bytes | dict | list):
        return value or ""
    return "" if value is None or value != value else str(value).strip()


def _image(cell: Any, table: Path, where: str) -> Path | Encoded | None:
    """A path from the table's folder, a file's bytes, or either as the Hub's datasets hold it."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return Encoded(where, cell)
    if not cell or not isinstance(cell, str):
        return None
    return table.parent / cell.replace("\\", "/")


def _find(header: Sequence[str], names: Sequence[str]) -> list[int]:
    wanted = {name.strip().casefold() for name in names}
    return [index for index, cell in enumerate(header) if cell.strip().casefold() in wanted]


def _column(path: Path, header: Sequence[str], names: Sequence[str], kind: str) -> int | None:
    found = _find(header, names)
    if len(found) > 1:
        both = " and ".join(repr(header[index]) for index in found)
        raise InputError(f"{path} has columns {both}; choose with --{kind}-column, or rename one")
    return found[0] if found else None
