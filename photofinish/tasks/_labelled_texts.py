"""Reads a table's texts, or pairs of texts, for the tasks whose labels are not one class."""

from collections.abc import Iterator
from typing import Any

from photofinish.datasets import tables
from photofinish.datasets.columns import Columns, has_columns, read_columns
from photofinish.datasets.data_spec import DataSpec


def text_columns(data: DataSpec, labels: Columns) -> Columns | None:
    """Names the columns of texts, if the data is a table that has them and these `labels`."""
    if data.kind not in ("table", "shards"):
        return None
    table = data.table(train=False)
    columns: Columns = {
        "text": [data.text_column] if data.text_column else tables.ITEM_COLUMNS["text"]
    }
    if pair := tables.pair_in(table, data.text_column):
        columns = {"text": pair[:1], "second text": pair[1:]}
    return columns if has_columns(table, {**columns, **labels}) else None


def labelled_texts(
    data: DataSpec, required: Columns, optional: Columns, unreadable: list[str]
) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yields each row's location, its item and its cells."""
    for where, row in read_columns(data.table(train=False), required, optional, unreadable):
        text = str(row["text"])
        yield where, (text, str(row["second text"])) if "second text" in row else text, row
