"""Reads folders of images or texts. Any labels come from class folders or a metadata table."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from photofinish.datasets import images, tables
from photofinish.datasets.data_spec import DataSpec
from photofinish.datasets.folder_files import (
    SUFFIXES,
    children,
    files_under,
    is_example,
    subfolders,
)
from photofinish.datasets.records import Table, is_table
from photofinish.datasets.source import Source, spool, unused_note
from photofinish.datasets.splits import SPLITS, preferred_splits
from photofinish.datasets.text_files import wrong_encoding
from photofinish.errors import InputError
from photofinish.interfaces import Task

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def unwrapped(root: Path, may_be_class: Callable[[str], bool] = lambda name: False) -> Path:
    """Descend through folders that hold only one other folder, as unpacked archives do."""
    while True:
        inside = children(root)
        folders = [each for each in inside if each.is_dir()]
        if len(folders) != 1 or any(is_example(each) for each in inside if each not in folders):
            return root
        only = folders[0]
        leads_up = root.resolve().is_relative_to(only.resolve())
        is_split = only.name.lower() in SPLITS and only.name != root.name
        if leads_up or is_split or may_be_class(only.name):
            return root
        root = only


def find_split(root: Path, train: bool) -> Path | None:
    """Find the subfolder to calibrate on (`train`) or to score, preferring one with labels.

    `train` and `valid` can also be names of classes. A folder therefore counts as a split only if
    it holds labels, or if all the folders beside it are splits too.
    """
    folders = {each.name.lower(): each for each in subfolders(root)}
    splits = [folders[name] for name in preferred_splits(folders, train)]
    with_labels = [each for each in splits if subfolders(each) or _metadata_in(each)]
    if with_labels:
        return with_labels[0]
    return splits[0] if splits and len(splits) == len(folders) else None


def read_split(
    data: DataSpec,
    name: str,
    task: Task,
    scratch: Path,
    train: bool,
    may_be_class: Callable[[str], bool],
) -> Source:
    """Read the split of a folder to calibrate on (`train`) or to score."""
    root, notes = data.path, []
    folder = top = unwrapped(root, may_be_class)
    if split := find_split(top, train):
        folder, name = unwrapped(split, may_be_class), f"{name}/{split.name}"
        if others := [each.name for each in subfolders(top) if each != split]:
            notes.append(f"Scoring {split.name}, not {', '.join(others)}.")
    if folder not in (root, split):
        notes.append(f"The examples are read from {folder.relative_to(root.parent)}.")
    levels = [folder, *(each for each in folder.parents if each.is_relative_to(root))]
    metadata = next(filter(None, map(_metadata_in, levels)), None) if task == "image" else None
    if metadata and _has_labels(metadata, data):
        source = _read_by_metadata(metadata, folder, name, scratch, data)
    else:
        source = read_folder(folder, name, task, scratch, data.encoding)
        if metadata:
            header = tables.header_of(Table(metadata, data.encoding))
            notes += unused_note("columns", header, metadata.name, labelled=False)
        elif not source.labels and (table := _table_in(levels)):
            notes.append(f"{table.name} is not read; if it holds the labels, give it as --data.")
    return replace(source, notes=[*source.notes, *notes])


def holds_images(root: Path) -> bool:
    return any(file.suffix.lower() in images.SUFFIXES for file in files_under(root))


def read_folder(
    root: Path, name: str, task: Task, scratch: Path, encoding: str | None = None
) -> Source:
    """Read the images or texts under `root`, each labelled with the name of its subfolder."""
    loose: list[Path] = []
    by_class: list[Path] = []
    stray: list[Path] = []
    for file in sorted(files_under(root)):
        wanted = file.suffix.lower() in SUFFIXES[task]
        (stray if not wanted else loose if file.parent == root else by_class).append(file)
    if not loose and not by_class:
        usual = ".jpg or .png" if task == "image" else ".txt"
        table = _table_in([root])
        raise InputError(
            f"{root} holds no {task}s; put them in a folder per class, as files such as {usual}, "
            f"or give a table{f', such as {table}' if table else ''}"
        )
    if len(loose) > len(by_class) > 0:
        raise InputError(
            f"{root} holds {task}s both by themselves ({loose[0].name}) and in folders "
            f"({by_class[0].relative_to(root)}); put all of them in a folder per class, or none"
        )
    unreadable = []
    if by_class and task == "image":
        unreadable = [f"{file}: it lies beside the class folders, with no label" for file in loose]
    elif by_class:
        stray += loose
    files = by_class or loose
    items: Sequence[object] = files
    if task == "text":
        faults: dict[Path, str] = {}
        items = spool(_texts(files, encoding, faults), scratch)
        files = [file for file in files if file not in faults]
        unreadable = [f"{file}: {fault}" for file, fault in faults.items()]
    labels = [file.parts[len(root.parts)] for file in files] if by_class else None
    notes = [f"Passing over {len(stray)} other file(s), such as {each}." for each in stray[:1]]
    return Source(name, items, labels, unreadable, notes)


def _metadata_in(folder: Path) -> Path | None:
    return next((each for each in children(folder) if each.name.lower() in METADATA), None)


def _table_in(folders: Sequence[Path]) -> Path | None:
    files = (file for folder in folders for file in children(folder))
    return next((file for file in files if is_table(file) and file.suffix.lower() != ".txt"), None)


def _has_labels(metadata: Path, data: DataSpec) -> bool:
    if data.label_column or data.text_column:
        return True
    header = tables.header_of(Table(metadata, data.encoding))
    wanted = (tables.ITEM_COLUMNS["image"], tables.LABEL_COLUMNS)
    return all(tables.find_columns(header, names) for names in wanted)


def _read_by_metadata(
    metadata: Path, folder: Path, name: str, scratch: Path, data: DataSpec
) -> Source:
    """Read the images in `folder` with the labels of a table, which may also list other splits."""
    listed = tables.read_table(
        metadata,
        name,
        "image",
        scratch,
        item_column=data.text_column,
        label_column=data.label_column,
        encoding=data.encoding,
    )
    if not listed.labels or not all(isinstance(item, Path) for item in listed.items):
        return listed
    paths = (Path(os.path.normpath(item)) for item in listed.items)
    folder = Path(os.path.normpath(folder))
    pairs = sorted(
        pair for pair in zip(paths, listed.labels, strict=True) if pair[0].is_relative_to(folder)
    )
    if not pairs:
        raise InputError(
            f"{metadata} lists no image in {folder}; write its paths from its own folder"
        )
    files = {file for file in files_under(folder) if file.suffix.lower() in images.SUFFIXES}
    unlisted = sorted(files - {path for path, _ in pairs})
    return Source(
        name,
        [path for path, _ in pairs],
        [label for _, label in pairs],
        [*listed.unreadable, *(f"{file}: {metadata.name} gives it no label" for file in unlisted)],
        [f"The labels are read from {metadata.name}.", *listed.notes],
    )


def _texts(files: Sequence[Path], encoding: str | None, faults: dict[Path, str]) -> Iterator[str]:
    for file in files:
        try:
            text = file.read_text(encoding or "utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            faults[file] = getattr(error, "strerror", f"it {wrong_encoding(encoding)}")
            continue
        if "\0" in text:
            faults[file] = f"it {wrong_encoding(encoding)}"
        elif text:
            yield text
        else:
            faults[file] = "it is empty"
