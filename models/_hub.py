"""The message for weights that cannot be had."""

import contextlib
from collections.abc import Iterator

from photofinish import InputError
from photofinish.errors import one_line


@contextlib.contextmanager
def fetching(checkpoint: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load {checkpoint} ({one_line(error, 200)}); check the name and the network. "
            "A built-in model also runs offline with --random-weights"
        ) from error
