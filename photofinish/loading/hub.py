"""The messages for a checkpoint that cannot be loaded."""

import contextlib
from collections.abc import Iterator

from huggingface_hub.errors import GatedRepoError

from photofinish.errors import InputError, one_line


@contextlib.contextmanager
def fetching(checkpoint: str) -> Iterator[None]:
    """Turn any error of loading `checkpoint` into an `InputError` that names its cure."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(_message(checkpoint, error)) from error


def _message(checkpoint: str, error: Exception) -> str:
    if _is_gated(error):
        return (
            f"{checkpoint} is gated; ask for access on its page on the Hugging Face Hub, then run "
            "`hf auth login` or set HF_TOKEN. A built-in model also runs with --random-weights"
        )
    # The `kernels` package names this argument too, when it cannot look up a kernel's publisher.
    if "trust_remote_code" in str(error) and "publisher" not in str(error):
        return f"{checkpoint} brings code of its own; read that, and add --trust-remote-code"
    if "--trust-remote-code" in str(error):
        return f"{checkpoint} asks for a kernel from the Hub; add --trust-remote-code to run it"
    return (
        f"cannot load {checkpoint} ({one_line(error, 200)}); check the name and the network. "
        "A built-in model also runs offline with --random-weights"
    )


def _is_gated(error: BaseException | None) -> bool:
    """Look for the Hub's error through all causes, since Transformers wraps it in its own."""
    return error is not None and (isinstance(error, GatedRepoError) or _is_gated(error.__cause__))
