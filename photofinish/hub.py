"""The message for weights that cannot be had."""

import contextlib
from collections.abc import Iterator

from photofinish.errors import InputError, one_line


@contextlib.contextmanager
def fetching(checkpoint: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{checkpoint} brings code of its own; read that, and add --trust-remote-code"
            ) from error
        raise InputError(
            f"cannot load {checkpoint} ({one_line(error, 200)}); check the name and the network. "
            "A built-in model also runs offline with --random-weights"
        ) from error
