"""`.npz` files: an array per input, with a row per example, and perhaps an array of labels."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from photofinish.datasets.preprocessing import Input
from photofinish.datasets.source import Lazy, Source
from photofinish.datasets.tables import LABEL_COLUMNS
from photofinish.errors import InputError
from photofinish.request import check_example


def is_arrays(data: str | None) -> bool:
    return data is not None and data.lower().endswith(".npz")


def read_arrays(
    path: Path, name: str, inputs: Sequence[Input], scratch: Path, label_column: str | None
) -> Source:
    files = _unpack(path, Path(tempfile.mkdtemp(dir=scratch)))
    own = {each.name.casefold() for each in inputs}
    usual = {label_column.casefold()} if label_column else {*LABEL_COLUMNS, "y"} - own
    label_keys = [key for key in files if key.casefold() in usual]
    if len(label_keys) > 1 or (label_column and not label_keys):
        raise InputError(f"{path} holds {', '.join(files)}; name the labels with --label-column")
    keys = _matched(path, [key for key in files if key not in label_keys], inputs)
    shapes = {key: _mapped(files[key]).shape for key in (*keys.values(), *label_keys)}
    counts = {shape[:1] for shape in shapes.values()}
    if len(counts) > 1 or counts & {(), (0,)}:
        raise InputError(f"{path} has shapes {shapes}; each must begin with the count of examples")
    for each in (each for each in inputs if each.name in keys):
        _check(path, keys[each.name], _mapped(files[keys[each.name]]), each)

    def example(index: int) -> dict[str, np.ndarray]:
        # Mapped anew each time, so that the pages which were read do not stay in this process.
        return {name: np.array(_mapped(files[key])[index]) for name, key in keys.items()}

    rows = Lazy(example, range(counts.pop()[0]))
    finite = [not any(np.isnan(each).any() for each in row.values()) for row in rows]
    kept = np.flatnonzero(finite)
    labels = labels_of(_mapped(files[label_keys[0]])) if label_keys else None
    unused = [key for key in files if key not in (*keys.values(), *label_keys * bool(labels))]
    return Source(
        name,
        Lazy(example, kept.tolist()),
        labels and [labels[index] for index in kept],
        [f"{path}, example {i}: it holds NaN" for i, ok in enumerate(finite) if not ok],
        [f"{key} is neither an input nor the classes, and is left aside." for key in unused],
    )


def labels_of(array: np.ndarray) -> list[str] | None:
    """None for the targets of a regression or a segmentation."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim != 1 or (array.dtype.kind == "f" and (array % 1 != 0).any()):
        return None
    return array.astype(str).tolist()


def _unpack(path: Path, folder: Path) -> dict[str, Path]:
    """NumPy reads a member only whole, and maps only plain files."""
    files = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for index, member in enumerate(archive.namelist()):
                files[member.removesuffix(".npy")] = file = folder / f"{index}.npy"
                with archive.open(member) as packed, file.open("wb") as plain:
                    shutil.copyfileobj(packed, plain)
                _mapped(file)
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(
            f"cannot read {path} ({error}); save arrays of numbers, not of objects, "
            "with numpy.savez"
        ) from error
    return files


def _mapped(file: Path) -> np.ndarray:
    return np.lib.format.open_memmap(file, mode="r")


def _matched(path: Path, keys: Sequence[str], inputs: Sequence[Input]) -> dict[str, str]:
    """Arrays go by name. Only a single one, or those saved without names, go by position."""
    by_name = {key.casefold(): key for key in keys}
    found = {i.name: by_name[i.name.casefold()] for i in inputs if i.name.casefold() in by_name}
    unnamed = len(keys) == 1 or all(re.fullmatch(r"arr_\d+", key) for key in keys)
    if not found and unnamed and len(keys) <= len(inputs):
        found = {each.name: key for each, key in zip(inputs, keys, strict=False)}
    if not found or any(each.name not in found and not each.optional for each in inputs):
        raise InputError(
            f"{path} holds {', '.join(keys) or 'no inputs'}, and the model takes "
            f"{', '.join(each.name for each in inputs)}; save the arrays under those names, "
            "and any labels as `labels`"
        )
    return found


def _check(path: Path, key: str, array: np.ndarray, wanted: Input) -> None:
    """Integers are not cast to floats: they would be pixels that nobody has scaled."""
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
