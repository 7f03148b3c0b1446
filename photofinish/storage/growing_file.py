"""A file that is replaced atomically many times, at the cost of writing only what has changed."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from photofinish.storage.paths import draft_of, write_whole

SMALL_BYTES = 2**20


class GrowingFile:
    """A file that each save replaces with a complete draft.

    Past `SMALL_BYTES`, the replaced copy is kept as the next draft, and only its end is rewritten.
    The file itself is never written to, so neither a kill nor a full disk can leave it incomplete.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, draft_of(path)
        self._kept = draft_of(path.with_name(f"{path.name}.old"))
        self._in_file: Sequence[bytes] = ()
        self._in_draft: Sequence[bytes] = ()

    def save(self, parts: Sequence[bytes]) -> None:
        in_draft, self._in_draft = self._in_draft, ()
        if sum(map(len, parts)) < SMALL_BYTES:
            write_whole(self._path, b"".join(parts))
        else:
            self._update_draft(in_draft, parts)
            # Without hard links there is no next draft, and each save writes everything.
            with contextlib.suppress(OSError):
                if self._in_file:
                    self._kept.hardlink_to(self._path)
            self._draft.replace(self._path)
            if self._kept.exists():
                self._kept.replace(self._draft)
                self._in_draft = self._in_file
        self._in_file = parts

    def tidy(self) -> None:
        """Remove the drafts, including those that a killed run has left."""
        self._draft.unlink(missing_ok=True)
        self._kept.unlink(missing_ok=True)

    def _update_draft(self, held: Sequence[bytes], parts: Sequence[bytes]) -> None:
        held = held if self._draft.exists() else ()
        pairs = enumerate(zip(held, parts, strict=False))
        same = next((index for index, (old, new) in pairs if old != new), len(held))
        with self._draft.open("r+b" if held else "wb") as file:
            file.seek(sum(map(len, parts[:same])))
            file.writelines(parts[same:])
            file.truncate()
            os.fsync(file.fileno())
        if self._path.exists():
            self._draft.chmod(self._path.stat().st_mode)
