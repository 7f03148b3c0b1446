"""The `Source` that every reader returns, and sequences that leave their items on disk."""

import array
import pickle
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Targets:
    """Labels that are not classes, with an array for each item.

    `note` says that they are not used, which holds unless a metric takes them.
    """

    values: Sequence[Any]
    note: str


@dataclass(frozen=True)
class Source:
    """Examples as they were found, with their labels as they were written.

    `unreadable` names each example that is left out, with the cause. If the items are a sample,
    `label_counts` has the number of examples of each label in the whole data. It is None if the
    items are all the data.
    """

    name: str
    items: Sequence[Any]
    labels: list[str] | None
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    label_counts: dict[str, int] | None = None
    targets: Targets | None = None


def unused_note(kind: str, names: Sequence[str], where: str, labelled: bool) -> list[str]:
    """Return the note that names a file's unused columns or arrays, or no note if it has none."""
    if not names:
        return []
    cure = "" if labelled else " If one holds the classes, name it with --label-column."
    return [f"These {kind} of {where} are not used: {', '.join(names)}.{cure}"]


@dataclass(frozen=True)
class Lazy(Sequence[Any]):
    """A sequence that makes each item from its key when the item is asked for."""

    make: Callable[[Any], Any]
    keys: Sequence[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        found = self.keys[index]
        return Lazy(self.make, found) if isinstance(index, slice) else self.make(found)


def spool(items: Iterable[Any], folder: Path) -> Lazy:
    """Write the items to a new file in `folder`, and return a sequence that reads them back."""
    offsets = array.array("q")
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        for item in items:
            offsets.append(file.tell())
            pickle.dump(item, file)
    path = Path(file.name)

    def read(offset: int) -> Any:
        with path.open("rb") as spooled:
            spooled.seek(offset)
            return pickle.load(spooled)

    return Lazy(read, offsets)
