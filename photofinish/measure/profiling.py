"""Marks named ranges for Nsight Systems, and records PyTorch's profile of a few calls."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

WINDOW_MS = 100.0
MAX_CALLS = 10
TOP_OPERATORS = 30


@contextlib.contextmanager
def marked(name: str) -> Iterator[None]:
    """Opens an NVTX range on a GPU, and a profiler's range while a trace is being recorded."""
    with contextlib.ExitStack() as ranges:
        if torch.cuda.is_initialized():
            ranges.enter_context(torch.cuda.nvtx.range(name))
        if torch.autograd._profiler_enabled():
            ranges.enter_context(record_function(name))
        yield


@contextlib.contextmanager
def recorded(stem: Path, device: torch.device) -> Iterator[None]:
    """Writes a Chrome trace, and a table of the operators that took most of the device's time."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU]
    if on_gpu:
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities) as profiler:
        yield
    profiler.export_chrome_trace(f"{stem}.json")
    table = profiler.key_averages().table(
        sort_by="self_device_time_total" if on_gpu else "self_cpu_time_total",
        row_limit=TOP_OPERATORS,
        max_name_column_width=80,
    )
    Path(f"{stem}.txt").write_text(table, encoding="utf-8")
