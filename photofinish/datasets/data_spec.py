"""Resolves the text of `--data` or `--calibration-data` into a `DataSpec`.

Requests keep that text, because result files and plug-ins hold it. Only this module interprets it.
The module does not import torch, so the parent process can use it too.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from photofinish.datasets.locations import download_of, path_of
from photofinish.datasets.records import Table, is_table
from photofinish.datasets.shards import Shards, list_shards, split_shards

ARRAY_SUFFIXES = (".npz", ".npy")

Kind = Literal["arrays", "table", "shards", "folder", "download", "other"]


class ReadOptions(Protocol):
    """The options that say how data is read. `Request` and `ModelRequest` both have them."""

    @property
    def encoding(self) -> str | None: ...
    @property
    def text_column(self) -> str | None: ...
    @property
    def label_column(self) -> str | None: ...


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """Where a user's data is, what kind it is, and how to read it.

    `given` is the text as the user wrote it, for messages. `path` is absolute. `kind` is one of:

    - `arrays`: an `.npz` or `.npy` file;
    - `table`: a delimited, JSON, Parquet or Arrow file, or a `.txt` file, which may also be prose;
    - `shards`: a folder that holds one table, as the Parquet or Arrow files in `shard_files`;
    - `folder`: any other folder, which should hold images or texts;
    - `download`: the public dataset that `download` names, in which case `path` does not exist;
    - `other`: anything else, such as prose in a `.md` file.
    """

    given: str
    path: Path
    kind: Kind
    download: str | None = None
    shard_files: tuple[Path, ...] = ()
    encoding: str | None = None
    text_column: str | None = None
    label_column: str | None = None

    def shards(self, train: bool) -> Shards | None:
        """Return the shards to calibrate on (`train`) or to score, or None for other kinds."""
        return split_shards(self.path, self.shard_files, train) if self.shard_files else None

    def table(self, train: bool) -> Table:
        """Return the data as a table, limited to one split if it is sharded."""
        shards = self.shards(train)
        return Table(self.path, self.encoding, shards.files if shards else ())


def resolve(given: str | None, options: ReadOptions) -> DataSpec | None:
    """Resolve an optional data option, and return None if it was left out."""
    return spec_of(given, options) if given else None


def spec_of(given: str, options: ReadOptions) -> DataSpec:
    """Work out what `given` names. A path that does not exist is not an error here."""
    path, download = path_of(given), download_of(given)
    shard_files: tuple[Path, ...] = ()
    kind: Kind
    if download:
        kind = "download"
    elif given.lower().endswith(ARRAY_SUFFIXES):
        kind = "arrays"
    elif path.is_dir():
        shard_files = list_shards(path)
        kind = "shards" if shard_files else "folder"
    else:
        kind = "table" if is_table(path) else "other"
    return DataSpec(
        given=given,
        path=path,
        kind=kind,
        download=download,
        shard_files=shard_files,
        encoding=options.encoding,
        text_column=options.text_column,
        label_column=options.label_column,
    )
