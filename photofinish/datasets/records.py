"""The rows of a delimited, JSON Lines or Parquet file, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet

from photofinish.errors import InputError

DELIMITED, JSON_LINES = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson")
TABLES = (*DELIMITED, *JSON_LINES, ".parquet")
SEPARATORS = "\t,;|"
QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
HEADER_WITHIN_LINES = 20
PARQUET_ROWS = 64

# A line's or row's number, and its cells or why it has none.
Record = tuple[int, list[Any] | str]


def records(path: Path, wanted_in: Callable[[Sequence[str]], int]) -> Iterator[Record]:
    """The header, then the rows. `wanted_in` counts the wanted columns that a line names."""
    suffix = path.suffix.lower()
    try:
        if suffix in DELIMITED:
            yield from _delimited(path, wanted_in)
        elif suffix in JSON_LINES:
            yield from _json_lines(path)
        elif suffix == ".parquet":
            yield from _parquet(path)
        else:
            raise InputError(f"{path} is not a table; give a .csv, .tsv, .jsonl or .parquet file")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    except (ValueError, OSError, csv.Error) as error:
        raise InputError(f"cannot read {path} as a table ({error}); save it again") from error


def _delimited(path: Path, wanted_in: Callable[[Sequence[str]], int]) -> Iterator[Record]:
    """The header is the line that names most of the wanted columns, under any separator."""
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding="utf-8-sig") as file:
        top = list(itertools.islice(file, HEADER_WITHIN_LINES))
        if not "".join(top).strip():
            raise ValueError("it is empty")

        def named(place: tuple[int, str]) -> tuple[int, bool]:
            cells = next(csv.reader([top[place[0]]], delimiter=place[1], skipinitialspace=True), [])
            return wanted_in(cells), len(cells) > 1

        first, separator = max(itertools.product(range(len(top)), SEPARATORS), key=named)
        lines = itertools.chain(top[first:], file)
        plain = separator == "\t" and _is_unquoted(path, first)
        quoting: Any = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
        reader = csv.reader(
            lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting
        )
        number = first
        try:
            for cells in reader:
                yield (number := first + reader.line_num), cells
        except csv.Error as error:
            raise ValueError(
                f"row {number + 1}: {error}; a text with a quote in it goes in double quotes, "
                'with its own doubled, as in "a ""fine"" film"'
            ) from error


def _is_unquoted(path: Path, first: int) -> bool:
    """Many tab-separated files know no quoting: each line is a row, and some quote is just text."""
    widths, stray = set(), False
    with path.open(encoding="utf-8-sig") as file:
        for line in filter(str.strip, itertools.islice(file, first, None)):
            widths.add(len(cells := line.rstrip("\n").split("\t")))
            stray |= any(cell.startswith('"') and not QUOTED.fullmatch(cell) for cell in cells)
    return stray and len(widths) == 1 and widths != {1}


def _json_lines(path: Path) -> Iterator[Record]:
    """The header has every key of any line. Letter case does not tell keys apart."""
    with path.open(encoding="utf-8-sig") as file:
        header = list(dict.fromkeys(key for line in file for key in _object(line) or ()))
        if not header:
            raise ValueError('each line must be one JSON object, such as {"text": "Fine"}')
        yield 0, header
        file.seek(0)
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for number, found in ((number, _object(line)) for number, line in lines):
            cells = "it is not a JSON object" if found is None else [found.get(k) for k in header]
            yield number, cells


def _object(line: str) -> dict[str, Any] | None:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return {k.strip().casefold(): v for k, v in found.items()} if isinstance(found, dict) else None


def _parquet(path: Path) -> Iterator[Record]:
    # Without a buffer size, a whole row group would be read at once.
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level")]
        yield 0, names
        batches = file.iter_batches(PARQUET_ROWS, columns=names, use_threads=False)
        rows = (list(row.values()) for batch in batches for row in batch.to_pylist())
        yield from enumerate(rows, 1)
