"""Folders of images or of texts: a folder per class, or plain files without labels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from photofinish.datasets import images
from photofinish.datasets.source import Source, spool
from photofinish.errors import InputError
from photofinish.interfaces import Task

SUFFIXES = {"image": images.SUFFIXES, "text": {".txt"}}
SCORED_SPLITS = ("val", "valid", "validation", "dev", "eval", "test", "testing")
TRAIN_SPLITS = ("train", "training")
HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")


def find_split(root: Path, train: bool) -> Path | None:
    """The part to calibrate on or to score, of which one with labels goes first.

    `train` and `valid` are also classes, so a split holds folders or has only splits beside it.
    """
    folders = {each.name.lower(): each for each in _folders(root)}
    only_splits = folders.keys() <= {*SCORED_SPLITS, *TRAIN_SPLITS}
    orders = (TRAIN_SPLITS, SCORED_SPLITS) if train else (SCORED_SPLITS, TRAIN_SPLITS)
    splits = [folders[name] for names in orders for name in names if name in folders]
    flat = splits if only_splits else []
    return next(iter([each for each in splits if _folders(each)] or flat), None)


def read_split(root: Path, name: str, task: Task, scratch: Path, train: bool) -> Source:
    if (split := find_split(root, train)) is None:
        return read_folder(root, name, task, scratch)
    source = read_folder(split, f"{name}/{split.name}", task, scratch)
    others = ", ".join(sorted(each.name for each in _folders(root) if each != split))
    return replace(
        source, notes=source.notes + [f"Scoring {split.name}, not {others}."] * bool(others)
    )


def holds_images(root: Path) -> bool:
    return any(file.suffix.lower() in images.SUFFIXES for file in _files(root))


def read_folder(root: Path, name: str, task: Task, scratch: Path) -> Source:
    loose: list[Path] = []
    by_class: list[Path] = []
    stray: list[Path] = []
    for file in sorted(_files(root)):
        wanted = file.suffix.lower() in SUFFIXES[task]
        (stray if not wanted else loose if file.parent == root else by_class).append(file)
    if not loose and not by_class:
        usual = ".jpg or .png" if task == "image" else ".txt"
        raise InputError(
            f"{root} holds no {task}s; put them in a folder per class, as files such as {usual}, "
            "or give a table"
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
        items = spool(_texts(files, faults), scratch)
        files = [file for file in files if file not in faults]
        unreadable = [f"{file}: {fault}" for file, fault in faults.items()]
    labels = [file.parts[len(root.parts)] for file in files] if by_class else None
    notes = [f"Passing over {len(stray)} other file(s), such as {each}." for each in stray[:1]]
    return Source(name, items, labels, unreadable, notes)


def _folders(root: Path) -> list[Path]:
    return [each for each in root.iterdir() if each.is_dir() and not each.name.startswith(HIDDEN)]


def _files(root: Path) -> Iterator[Path]:
    """Links to folders are followed, unless they lead back up."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename} ({error.strerror}); make it readable")

    for name, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        above = {each.resolve() for each in (Path(name), *Path(name).parents)}
        visible = (each for each in folders if not each.startswith(HIDDEN))
        folders[:] = [each for each in visible if Path(name, each).resolve() not in above]
        yield from (Path(name, each) for each in files if not each.startswith(HIDDEN))


def _texts(files: Sequence[Path], faults: dict[Path, str]) -> Iterator[str]:
    for file in files:
        try:
            text = file.read_text("utf-8-sig").strip()
        except (OSError, UnicodeDecodeError) as error:
            faults[file] = getattr(error, "strerror", "it is not UTF-8 text")
            continue
        if text:
            yield text
        else:
            faults[file] = "it is empty"
