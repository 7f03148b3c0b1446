"""Trims this process's heap, so that freed memory does not count towards a row's peak."""

import contextlib
import ctypes
import gc
from pathlib import Path


def forget_host_peak() -> None:
    """Hands free heap back to the system, and starts the high-water mark again from there."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
