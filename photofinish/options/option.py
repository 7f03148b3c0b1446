"""An option as a value, so that commands can share it and order it in their help."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    """Holds what `add_argument` takes. Options with one `exclusive` name exclude each other."""

    flags: tuple[str, ...]
    settings: Mapping[str, Any]
    exclusive: str | None = None

    @property
    def dest(self) -> str:
        return self.settings.get("dest") or self.flags[0].removeprefix("--").replace("-", "_")


# A command's options, under the headings of its help.
Sections = Mapping[str, Sequence[Option]]


def option(flags: str, help: str, exclusive: str | None = None, **settings: Any) -> Option:
    """Declares an option. `flags` holds its spellings, separated by spaces."""
    return Option(tuple(flags.split()), {"help": help, **settings}, exclusive)


def switch(flags: str, help: str, **settings: Any) -> Option:
    """Declares an option that takes no value."""
    return option(flags, help, **{"action": "store_true", **settings})
