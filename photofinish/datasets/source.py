"""What every reader gives."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    """Texts or image files as they were found, with their labels as they were written."""

    name: str
    items: list[str] | list[Path]
    labels: list[str] | None
