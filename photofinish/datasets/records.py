"""Reads the rows of a delimited, JSON, Parquet or Arrow table, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow
import pyarrow.parquet

from photofinish.datasets import shards
from photofinish.datasets.text_files import open_text, suffix_of
from photofinish.errors import InputError

DELIMITED, JSON = (".csv", ".tsv", ".txt"), (".json", ".jsonl", ".ndjson")
TABLES = (*DELIMITED, *JSON, *shards.SUFFIXES)
SEPARATORS = "\t,;|"
QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
HEADER_WITHIN_LINES = 20
ARROW_ROWS = 64
MISSING_PARTITION = "__HIVE_DEFAULT_PARTITION__"

# A record is a line's or row's number, with its cells or the reason why it has none.
Record = tuple[int, list[Any] | str]


@dataclass(frozen=True)
class Table:
    """A table's file, or a folder together with the `shards` in it that are read."""

    path: Path
    encoding: str | None = None
    shards: Sequence[Path] = ()

    @property
    def folder(self) -> Path:
        """The folder that relative paths in the table start from."""
        return self.path if self.shards else self.path.parent


def is_table(path: Path) -> bool:
    return suffix_of(path) in TABLES


def records(table: Table, wanted_in: Callable[[Sequence[str]], int]) -> Iterator[Record]:
    """Yield the header, then the rows. `wanted_in` counts the wanted columns that a line names."""
    path, suffix = table.path, suffix_of(table.path)
    try:
        if table.shards or suffix in shards.SUFFIXES:
            yield from _columnar(table)
        elif suffix in DELIMITED:
            yield from _delimited(table, wanted_in)
        elif suffix in JSON and _is_json_lines(table):
            yield from _json_rows(lambda: _json_lines(table))
        elif suffix in JSON:
            objects = _json_document(table)
            yield from _json_rows(lambda: enumerate(objects, 1))
        else:
            raise InputError(
                f"{path} is not a table; give a .csv, .tsv, .json, .jsonl or .parquet file"
            )
    except (ValueError, OSError, RecursionError, csv.Error, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as a table ({error}); save it again") from error


def _delimited(table: Table, wanted_in: Callable[[Sequence[str]], int]) -> Iterator[Record]:
    """Read a delimited file.

    Its header is the line that names most of the wanted columns, under any separator.
    """
    csv.field_size_limit(2**31 - 1)
    with open_text(table.path, table.encoding) as file:
        top = list(itertools.islice(file, HEADER_WITHIN_LINES))
        if not "".join(top).strip():
            raise ValueError("it is empty")
        if "\0" in top[0]:
            raise UnicodeError

        def score(candidate: tuple[int, str]) -> tuple[int, bool]:
            cells = next(
                csv.reader([top[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), []
            )
            return wanted_in(cells), len(cells) > 1

        first, separator = max(itertools.product(range(len(top)), SEPARATORS), key=score)
        lines = itertools.chain(top[first:], file)
        plain = separator == "\t" and _is_unquoted(table, first)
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


def _is_unquoted(table: Table, first: int) -> bool:
    """Return whether quotes in a tab-separated file are just text.

    Many such files use no quoting. In them every line is a whole row, and some quote is unmatched.
    """
    widths, stray = set(), False
    with open_text(table.path, table.encoding) as file:
        for line in filter(str.strip, itertools.islice(file, first, None)):
            widths.add(len(cells := line.rstrip("\n").split("\t")))
            stray |= any(cell.startswith('"') and not QUOTED.fullmatch(cell) for cell in cells)
    return stray and len(widths) == 1 and widths != {1}


def _json_rows(numbered: Callable[[], Iterable[tuple[int, Any]]]) -> Iterator[Record]:
    """Yield a header with every key of any object, then the rows. Keys are case-insensitive."""
    header = list(dict.fromkeys(key for _, each in numbered() for key in _object(each) or ()))
    if not header:
        raise ValueError(
            'each example must be a JSON object, such as {"text": "Fine"}, '
            "on a line of its own or in one array"
        )
    yield 0, header
    for number, each in numbered():
        found = _object(each)
        yield number, "it is not a JSON object" if found is None else [found.get(k) for k in header]


def _object(value: Any) -> dict[str, Any] | None:
    if not isinstance(value, dict):
        return None
    return {str(key).strip().casefold(): each for key, each in value.items()}


def _json_lines(table: Table) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value. A line that is not valid JSON has the value None."""
    with open_text(table.path, table.encoding) as file:
        for number, line in enumerate(file, 1):
            if "\0" in line and number == 1:
                raise UnicodeError
            if line.strip():
                yield number, _parsed(line)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_json_lines(table: Table) -> bool:
    """Return whether the file is JSON Lines and not one JSON document.

    Both forms are found under both suffixes, so the first two lines decide.
    """
    top = [value for _, value in itertools.islice(_json_lines(table), 2)]
    if suffix_of(table.path) == ".json":
        return len(top) == 2 and isinstance(top[0], dict)
    with open_text(table.path, table.encoding) as file:
        starts_array = file.read(100).lstrip().startswith("[")
    return not starts_array or any(isinstance(value, dict) for value in top)


def _json_document(table: Table) -> list[Any]:
    """Read an array of examples, an object that wraps one, or columns as pandas writes them."""
    with open_text(table.path, table.encoding) as file:
        document = json.load(file)
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    import pandas as pd

    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        frame = pd.DataFrame(document["data"], columns=document["columns"], dtype=object)
        return frame.to_dict("records")
    lists = {key: each for key, each in document.items() if isinstance(each, list)}
    nested = [key for key, each in lists.items() if each and isinstance(each[0], dict)]
    if len(nested) > 1:
        raise InputError(
            f"{table.path} holds the arrays {', '.join(nested)}; save the one to score by itself"
        )
    if nested:
        return lists[nested[0]]
    if len(lists) == len(document) or all(isinstance(each, dict) for each in document.values()):
        return pd.DataFrame(document, dtype=object).to_dict("records")
    return [document]


def _columnar(table: Table) -> Iterator[Record]:
    """Read Parquet or Arrow files.

    A shard in a folder such as `label=1` has that value in each of its rows.
    """
    header: list[str] | None = None
    number = 0
    for file in table.shards or [table.path]:
        folders = (part.partition("=") for part in file.relative_to(table.folder).parts[:-1])
        shared = {
            key: None if value == MISSING_PARTITION else unquote(value)
            for key, equals, value in folders
            if equals
        }
        batches = _batches(file)
        names = [*next(batches).names, *shared]
        names = [name for name in dict.fromkeys(names) if not name.startswith("__index_level")]
        if header is None:
            yield 0, (header := names)
        if set(names) != set(header):
            raise InputError(
                f"{file} has the columns {names}, and {table.shards[0].name} has {header}; "
                "give one file, or a folder with the shards of one table"
            )
        for row in (shared | row for batch in batches for row in batch.to_pylist()):
            yield (number := number + 1), [row[name] for name in header]


def _batches(file: Path) -> Iterator[Any]:
    """Yield the file's schema, then its rows in small batches."""
    if file.suffix.lower() == ".arrow":
        with pyarrow.memory_map(str(file)) as mapped:
            yield (stream := pyarrow.ipc.open_stream(mapped)).schema
            for batch in stream:
                yield from (batch.slice(i, ARROW_ROWS) for i in range(0, len(batch), ARROW_ROWS))
        return
    # Without a buffer size, a whole row group would be read at once.
    with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
        yield parquet.schema_arrow
        yield from parquet.iter_batches(ARROW_ROWS, use_threads=False)
