"""Opens a user's text file in the encoding that `--encoding` names."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from photofinish.errors import InputError


def suffix_of(path: Path) -> str:
    """Return the suffix that names the file's format, such as `.csv` for `reviews.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def wrong_encoding(encoding: str | None) -> str:
    return (
        f"is not {encoding or 'UTF-8'} text; name its encoding, "
        "as in --encoding cp1252 or --encoding utf-16"
    )


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} {wrong_encoding(encoding)}") from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"cannot unpack {path} ({error}); compress or copy it again") from error
