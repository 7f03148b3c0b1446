"""Reads `.npz` and `.npy` files, with an array per input, a row per example, and perhaps labels."""

import functools
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from photofinish.datasets.preprocessing import Input
from photofinish.datasets.source import Lazy, Source, Targets, unused_note
from photofinish.datasets.splits import SPLITS, preferred_splits
from photofinish.datasets.tables import LABEL_COLUMNS
from photofinish.errors import InputError
from photofinish.request import check_example

# A name in the second group counts only if no array has a name from the first.
LABEL_NAMES = (
    (*LABEL_COLUMNS, "y"),
    ("y_true", "ytrue", "true_labels", "targets", "ys", "gt", "ground_truth"),
)
INPUT_NAMES = ("x", "xs", "input", "inputs", "data", "features", "images")
SPLIT = "|".join(sorted(SPLITS, key=len, reverse=True))
WITH_SPLIT = (
    re.compile(rf"(?P<name>[xy]|.+(?=_))_?(?P<split>{SPLIT})"),
    re.compile(rf"(?P<split>{SPLIT})(_|(?=[xy]$))(?P<name>.+)"),
)

VALUES_PER_SCAN = 2**22
READ_ERRORS = (zipfile.BadZipFile, zlib.error, ValueError, EOFError)


@dataclass
class _Rows:
    """A function that returns one row of each input.

    Its pickle holds the files' paths, and not their data.
    """

    files: Mapping[str, Path]

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: _mapped(file) for name, file in self.files.items()}

    def __call__(self, index: int) -> dict[str, np.ndarray]:
        return {name: np.array(array[index]) for name, array in self.arrays.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rows, (self.files,)


def has_train_arrays(path: Path) -> bool:
    """Return whether the file holds a training split beside the one that is scored."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        keys = [member.removesuffix(".npy") for member in archive.namelist()]
    train, scored = (split_keys(keys, set(), train) for train in (True, False))
    return train[0] != scored[0] and train[1].keys() == scored[1].keys()


def read_arrays(
    path: Path,
    name: str,
    inputs: Sequence[Input],
    scratch: Path,
    label_column: str | None,
    train: bool = False,
) -> Source:
    files = {"arr_0": path} if path.suffix.lower() == ".npy" else _unpack(path, scratch)
    arrays, faults = {}, {}
    for key, file in files.items():
        try:
            arrays[key] = _mapped(file)
        except READ_ERRORS as error:
            faults[key] = error
    ranks = {key: arrays[key].ndim if key in arrays else 1 for key in files}
    roles = roles_of(path, ranks, inputs, label_column, train)
    used = [*roles.inputs.values(), *filter(None, [roles.labels])]
    for key in (key for key in used if key in faults):
        raise _unreadable(path, f"{key}: {faults[key]}")
    shapes = {key: arrays[key].shape for key in used}
    counts = {shape[:1] for shape in shapes.values()}
    if len(counts) > 1 or counts & {(), (0,)}:
        raise InputError(f"{path} has shapes {shapes}; each must begin with the count of examples")
    causes: dict[int, str] = {}
    labels = labels_of(arrays[roles.labels]) if roles.labels else None
    if labels and any(labels):
        causes = {index: "it has no label" for index, label in enumerate(labels) if not label}
    else:
        labels = None
    for each in (each for each in inputs if each.name in roles.inputs):
        key = roles.inputs[each.name]
        check_input(path, key, arrays[key], each)
        causes |= dict.fromkeys(_rows_with_nan(files[key]), "it holds NaN")
    kept = [index for index in range(counts.pop()[0]) if index not in causes]
    notes, targets = [], None
    if labels and roles.labels and roles.labels.startswith("arr_"):
        notes.append(f"The labels are read from {roles.labels}, the last array of {path.name}.")
    if roles.labels and not labels:
        notes.append(f"{roles.labels} in {path.name} is not used: it is not one class per example.")
        targets = Targets(Lazy(arrays[roles.labels].__getitem__, kept), notes[-1])
    unused = [key for key in files if key not in used]
    return Source(
        f"{name}/{roles.split}" if roles.split else name,
        Lazy(_Rows({each: files[key] for each, key in roles.inputs.items()}), kept),
        labels and [labels[index] for index in kept],
        [f"{path}, example {index}: {cause}" for index, cause in sorted(causes.items())],
        [*notes, *unused_note("arrays", unused, path.name, labelled=bool(roles.labels))],
        targets=targets,
    )


@dataclass(frozen=True)
class Roles:
    """The role of each array in a file.

    `inputs` maps each input's name to the key of its array, and `labels` is the key of the labels.
    """

    inputs: dict[str, str]
    labels: str | None
    split: str | None


def roles_of(
    path: Path,
    ranks: Mapping[str, int],
    inputs: Sequence[Input],
    label_column: str | None,
    train: bool = False,
) -> Roles:
    """Match a file's arrays to the model's inputs and to the labels.

    `ranks` maps each array's key to its number of dimensions.
    """
    own = {each.name.casefold() for each in inputs}
    split, keys = split_keys(list(ranks), own, train)
    label = _label_key(path, list(ranks), keys, own, label_column)
    keys = {name: key for name, key in keys.items() if key != label}
    found = {
        each.name: keys[each.name.casefold()] for each in inputs if each.name.casefold() in keys
    }
    required = max(sum(not each.optional for each in inputs), 1)
    unnamed = list(keys.values())
    if not found and all(re.fullmatch(r"arr_\d+", key) for key in unnamed):
        # In `savez(file, x, y)`, the labels follow the inputs.
        spare = len(unnamed) > required and label is None
        if spare and (len(unnamed) == len(inputs) + 1 or ranks[unnamed[-1]] == 1):
            label = unnamed.pop()
        if len(unnamed) <= len(inputs):
            found = {each.name: key for each, key in zip(inputs, unnamed, strict=False)}
    elif not found:
        usual = [key for name, key in keys.items() if name in INPUT_NAMES or len(keys) == 1]
        if len(usual) == 1:
            found = {inputs[0].name: usual[0]}
    if not found or any(each.name not in found and not each.optional for each in inputs):
        raise InputError(
            f"{path} holds {', '.join(keys.values()) or 'no inputs'}, and the model takes "
            f"{', '.join(each.name for each in inputs)}; save the arrays under those names, "
            "and any labels as `labels`"
        )
    return Roles(found, label, split)


def split_keys(
    keys: Sequence[str], own: set[str], train: bool
) -> tuple[str | None, dict[str, str]]:
    """Pick one split of keys such as `X_train` and `X_test`, and map `x` to that split's key.

    Keys that name no split, or that are among the model's `own` input names, are kept.
    """
    by_split: dict[str | None, dict[str, str]] = {None: {}}
    for key in keys:
        matches = (pattern.fullmatch(key.casefold()) for pattern in WITH_SPLIT)
        if key.casefold() not in own and (match := next(filter(None, matches), None)):
            by_split.setdefault(match["split"], {})[match["name"]] = key
        else:
            by_split[None][key.casefold()] = key
    for split in preferred_splits(by_split, train):
        if by_split[None].keys().isdisjoint(by_split[split]):
            return split, by_split[None] | by_split[split]
    return None, by_split[None]


def _label_key(
    path: Path, all_keys: Sequence[str], keys: Mapping[str, str], own: set[str], asked: str | None
) -> str | None:
    if asked:
        # `y_test` stands for `y_train` too, when the other split is read.
        names = {*split_keys([asked], set(), train=False)[1], asked.casefold()}
        found = [key for name, key in keys.items() if name in names]
        found = found or [key for key in all_keys if key.casefold() == asked.casefold()]
    else:
        groups = (
            [keys[name] for name in names if name in keys.keys() - own] for names in LABEL_NAMES
        )
        found = next(filter(None, groups), [])
    if len(found) > 1 or (asked and not found):
        raise InputError(f"{path} holds {', '.join(all_keys)}; name the labels with --label-column")
    return found[0] if found else None


def labels_of(array: np.ndarray) -> list[str] | None:
    """Return each example's class, or an empty string where the class is missing.

    Return None for targets that are not classes, such as those of a regression, a tagger or a
    segmentation.
    """
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim not in (1, 2) or array.dtype.kind == "V":
        return None
    import pandas as pd

    missing = pd.isna(array) if array.ndim == 1 else pd.isna(array).any(axis=1)
    known = array[~missing]
    if array.dtype.kind == "O":
        if not all(map(np.isscalar, known.flat)):
            return None
        known = np.array(known.tolist())
    if known.ndim == 2 and np.isin(known, (0, 1)).all() and (known.sum(axis=1) == 1).all():
        known = known.argmax(axis=1)
    if known.ndim != 1 or (known.dtype.kind == "f" and (known != known.round()).any()):
        return None
    if known.dtype.kind == "S":
        known = np.char.decode(known, "utf-8", "replace")
    labels = np.full(len(array), "", object)
    labels[~missing] = known.astype(str)
    return labels.tolist()


def check_input(path: Path, key: str, array: np.ndarray, wanted: Input) -> None:
    """Refuse an array whose type or shape the model's input does not take.

    Integers are not cast to floats, because they are probably pixels that nobody has scaled.
    """
    check_example(f"{key} in {path}", array.shape[1:])
    floats = array.dtype.kind == "f"
    if array.dtype.kind not in "fiub" or (wanted.dtype and floats != ("float" in wanted.dtype)):
        raise InputError(
            f"{key} in {path} is {array.dtype}, and the model takes {wanted.dtype or 'numbers'}; "
            "save the inputs as they are after preprocessing"
        )
    if not wanted.takes(array.shape[1:]):
        raise InputError(
            f"each example of {key} in {path} has shape {array.shape[1:]}, and the model takes "
            f"{wanted.shape}; save the inputs as they are after preprocessing"
        )


def _rows_with_nan(file: Path) -> list[int]:
    """List the rows that hold NaN.

    The file is mapped anew, so that the pages which the scan reads do not stay in this process.
    """
    array = _mapped(file)
    if array.dtype.kind != "f":
        return []
    step, axes = max(VALUES_PER_SCAN // array[0].size, 1), tuple(range(1, array.ndim))
    parts = [
        np.isnan(array[start : start + step]).any(axes) for start in range(0, len(array), step)
    ]
    return np.flatnonzero(np.concatenate(parts)).tolist()


def _unpack(path: Path, scratch: Path) -> dict[str, Path]:
    """Extract an `.npz` file's arrays into `scratch`, so that they can be memory-mapped.

    NumPy can only read a member of an archive whole, and can only map a plain file.
    """
    folder, files = Path(tempfile.mkdtemp(dir=scratch)), {}
    try:
        with zipfile.ZipFile(path) as archive:
            for index, member in enumerate(archive.namelist()):
                files[member.removesuffix(".npy")] = file = folder / f"{index}.npy"
                with archive.open(member) as packed, file.open("wb") as plain:
                    shutil.copyfileobj(packed, plain)
    except READ_ERRORS as error:
        raise _unreadable(path, str(error)) from error
    return files


def _unreadable(path: Path, cause: str) -> InputError:
    return InputError(
        f"cannot read {path} ({cause}); save arrays of numbers, not of objects, with numpy.savez, "
        "and names as labels.astype(str)"
    )


def _mapped(file: Path) -> np.ndarray:
    return np.lib.format.open_memmap(file, mode="r")
