"""From labels as people write them to the model's own class indices."""

import re
from collections import defaultdict
from collections.abc import Sequence

from photofinish.errors import InputError

# As spreadsheets and NumPy write one, too: 1.0, 1,00 or 1.000e+00.
WHOLE_NUMBER = r"(\d{1,9})([.,]0*)?([eE]\+?0+)?"


def class_indices(labels: Sequence[str], classes: Sequence[Sequence[str]], where: str) -> list[int]:
    """A label is one of a class's names, or its index; the order of folders means nothing."""
    by_name = defaultdict(set)
    for index, names in enumerate(classes):
        for name in names:
            by_name[_plain(name)].add(index)

    def index_of(label: str) -> int:
        found = by_name.get(_plain(label), set())
        if len(found) == 1:
            return min(found)
        if found:
            raise InputError(
                f"the label {label!r} in {where} names several classes, {sorted(found)}; "
                "use the index of the one that you mean"
            )
        if (number := re.fullmatch(WHOLE_NUMBER, label.strip())) and (
            int(number[1]) < len(classes)
        ):
            return int(number[1])
        some = ", ".join(name for names in classes[:2] for name in names[:3])
        raise InputError(
            f"the label {label!r} in {where} is not a class of the model; use its class names "
            f"(such as {some}) or indices from 0 to {len(classes) - 1}"
        )

    indices = {label: index_of(label) for label in dict.fromkeys(labels)}
    return [indices[label] for label in labels]


def _plain(name: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.strip().casefold())
