"""Text tables: a column of texts and, where there is one, a column of labels."""

import csv
import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from photofinish.datasets.source import Source
from photofinish.errors import InputError

TEXT_COLUMNS = ("text", "sentence", "review", "content", "comment")
LABEL_COLUMNS = ("label", "labels", "sentiment", "class", "target", "category")
SEPARATORS = "\t,;|"
HEADER_WITHIN_LINES = 20

# A line's or row's number, and its cells.
Record = tuple[int, list[str]]


def read_table(
    path: Path, name: str, text_column: str | None = None, label_column: str | None = None
) -> Source:
    text_names = [text_column] if text_column else TEXT_COLUMNS
    label_names = [label_column] if label_column else LABEL_COLUMNS
    (_, header), *records = _records(path, text_names, label_names)
    text = _column(path, header, text_names, "--text-column")
    label = _column(path, header, label_names, "--label-column")
    others = [cell for index, cell in enumerate(header) if cell and index != text]
    if text is None or (label is None and (label_column or others)):
        kind, names = ("text", text_names) if text is None else ("label", label_names)
        raise InputError(
            f"{path} has no {kind} column ({', '.join(names)}) in its header "
            f"{[cell[:30] for cell in header[:10]]}; name the column with --{kind}-column"
        )
    texts, labels = [], []
    for number, cells in records:
        cells += [""] * (len(header) - len(cells))
        if not any(cells) or cells == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}, has more cells than the header; "
                "put texts that hold the separator in double quotes"
            )
        for kind, column in (("text", text), ("label", label)):
            if column is not None and not cells[column]:
                raise InputError(f"{path}, row {number}, has no {kind}; fill it in or remove it")
        texts.append(cells[text])
        labels += [] if label is None else [cells[label]]
    if not texts:
        raise InputError(f"{path} has a header and no examples; add a row per example")
    return Source(name, texts, labels or None)


def _records(path: Path, text_names: Sequence[str], label_names: Sequence[str]) -> list[Record]:
    """The header, then the rows below it."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".txt", ".parquet"):
        raise InputError(f"{path} is not a table of texts; give a .csv, .tsv or .parquet file")
    try:
        if suffix != ".parquet":
            return _delimited(path.read_text("utf-8-sig"), text_names, label_names)
        frame = pd.read_parquet(path).astype("string").fillna("")
        rows = [frame.columns, *frame.itertuples(index=False)]
        return [(number, [str(c).strip() for c in row]) for number, row in enumerate(rows)]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    except (ValueError, csv.Error) as error:
        raise InputError(f"cannot read {path} as a table ({error}); save it again") from error


def _delimited(text: str, text_names: Sequence[str], label_names: Sequence[str]) -> list[Record]:
    """The header is the line that names most of the wanted columns, under any separator."""
    lines = io.StringIO(text).readlines()
    if not text.strip():
        raise ValueError("it is empty")

    def named(place: tuple[int, str]) -> tuple[int, bool]:
        cells = next(csv.reader([lines[place[0]]], delimiter=place[1], skipinitialspace=True), [])
        wanted = sum(bool(_matches(cells, names)) for names in (text_names, label_names))
        return wanted, len(cells) > 1

    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    places = itertools.product(range(min(len(lines), HEADER_WITHIN_LINES)), SEPARATORS)
    first, separator = max(places, key=named)
    reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True, strict=True)
    records: list[Record] = []
    try:
        records.extend((first + reader.line_num, [c.strip() for c in cells]) for cells in reader)
    except csv.Error as error:
        raise ValueError(
            f"row {records[-1][0] + 1 if records else first + 1}: {error}; a text with a quote in "
            'it goes in double quotes, with its own doubled, as in "a ""fine"" film"'
        ) from error
    return records


def _matches(header: Sequence[str], names: Sequence[str]) -> list[int]:
    wanted = {name.strip().casefold() for name in names}
    return [index for index, cell in enumerate(header) if cell.strip().casefold() in wanted]


def _column(path: Path, header: Sequence[str], names: Sequence[str], flag: str) -> int | None:
    found = _matches(header, names)
    if len(found) > 1:
        candidates = " and ".join(repr(header[index]) for index in found)
        raise InputError(f"{path} has columns {candidates}; choose with {flag}, or rename one")
    return found[0] if found else None
