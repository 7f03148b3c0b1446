"""Reads the named columns of a table, for the tasks whose examples have several parts."""

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from photofinish.datasets import tables
from photofinish.datasets.records import Table, records
from photofinish.errors import InputError

# This maps the key of each wanted column to the names that it may have.
Columns = Mapping[str, Sequence[str]]
# NumPy prints `array(`, or texts with no comma between them, which Python would join into one.
PRINTED_ARRAY = re.compile(r"""array\(\[|[^\[,\s]['"]\s+['"]""")


def has_columns(table: Table, columns: Columns) -> bool:
    wanted = list(map(_spellings, columns.values()))
    header = tables.header_with(table, wanted)
    return all(tables.find_columns(header, names) for names in wanted)


def read_columns(
    table: Table, required: Columns, optional: Columns, unreadable: list[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's location and its cells by key.

    An optional column that the table lacks has no key. A row with an empty required cell goes to
    `unreadable`. Of several columns that fit one key, the one with the earliest name counts.
    """
    wanted = {key: _spellings(names) for key, names in {**required, **optional}.items()}
    found = records(table, tables.counter_of(wanted.values()))
    header = [tables.plain_cell(cell) for cell in next(found)[1]]
    indices = {}
    for key, names in wanted.items():
        if fitting := [index for name in names for index in tables.find_columns(header, [name])]:
            indices[key] = fitting[0]
        elif key in required:
            raise InputError(
                f"{table.path} has no {key} column in its header "
                f"{[cell[:30] for cell in header[:10]]}; name one of its columns {names[0]}"
            )
    for where, cells in tables.rows_of(table.path, header, found, unreadable):
        row = {key: cells[index] for key, index in indices.items()}
        if empty := next((key for key in required if not row[key]), None):
            unreadable.append(f"{where}: it has no {empty}")
        else:
            yield where, row


def nested(cell: Any, where: str) -> Any:
    """Return the list or dictionary that a cell of a delimited table spells, or else the cell."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        if PRINTED_ARRAY.search(cell):
            raise InputError(
                f"{where}, holds an array as NumPy prints it, which may have lost values; save "
                "the table as JSONL or Parquet"
            )
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    return cell


def _spellings(names: Sequence[str]) -> list[str]:
    """Add each name as a spreadsheet's header has it, with spaces between its words."""
    return [*names, *(re.sub(r"(?<=\w)[_-](?=\w)", " ", name) for name in names)]
