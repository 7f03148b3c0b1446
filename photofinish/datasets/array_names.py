"""Decides which of a file's named arrays feed which inputs, and which holds the labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from photofinish.datasets.preprocessing import Input
from photofinish.datasets.splits import SPLITS, preferred_splits
from photofinish.datasets.tables import LABEL_COLUMNS
from photofinish.errors import InputError

# The second group of names counts only where no array has a name of the first.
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


@dataclass(frozen=True)
class Roles:
    """`inputs` maps each input's name to its array's key. `labels` is a key too."""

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
    """`ranks` has each array's key and its number of dimensions."""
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
        # As in `savez(file, x, y)`, labels follow the inputs.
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
    """Picks one split of keys such as `X_train` and `X_test`, and maps `x` to that split's key.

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
