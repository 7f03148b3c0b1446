"""Measures a process's peak memory above its idle size, from high-water marks, not samples."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pynvml
import torch

from photofinish.processes.heap import forget_host_peak
from photofinish.results.schema import MB, Memory

LIBRARY = re.compile(rb"\.so(\.[\d.]+)?$")


class CpuMeter:
    """Measures resident memory, less the pages of shared libraries.

    A forked worker maps library code again when it first runs it, which says nothing about the
    model.
    """

    def __init__(self) -> None:
        self._peak = 0
        self._idle = _status_bytes("VmRSS")
        self._idle_libraries = _library_bytes() if self._idle else 0

    def read(self) -> Memory:
        high_water = _status_bytes("VmHWM")
        if not high_water or not self._idle:
            return Memory()
        libraries = _library_bytes() - self._idle_libraries
        self._peak = max(self._peak, high_water - libraries - self._idle)
        return Memory(process_peak=_mb(self._peak), idle=_mb(self._idle))


class CudaMeter:
    """Reads the driver's count for this process, which covers every runtime, and PyTorch's own.

    Create it before the process has a CUDA context.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._uuid = gpu_uuid(device)
        before = process_bytes(self._uuid)
        torch.cuda.set_device(device.index or 0)
        # The first kernel of any process, whatever it is, makes the context grow.
        torch.ones(1, device=device).item()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        now = process_bytes(self._uuid)
        self._pid = own_pid(set(before), set(now))
        self._idle = now.get(self._pid)

    def read(self) -> Memory:
        torch.cuda.synchronize(self._device)
        allocated = _mb(torch.cuda.max_memory_allocated(self._device))
        held = process_bytes(self._uuid).get(self._pid)
        if not held or not self._idle:
            return Memory(max_allocated=allocated)
        # Other runtimes keep what they allocate. Only PyTorch releases blocks, and it counts them.
        reserved = torch.cuda.memory_reserved(self._device)
        handed_back = torch.cuda.max_memory_reserved(self._device) - reserved
        peak = held + handed_back - self._idle
        return Memory(max_allocated=allocated, process_peak=_mb(peak), idle=_mb(self._idle))


def start_meter(device: torch.device) -> CpuMeter | CudaMeter:
    return CudaMeter(device) if device.type == "cuda" else CpuMeter()


def forget_peaks(device: torch.device) -> None:
    forget_host_peak()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def gpu_uuid(device: torch.device) -> str:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def process_bytes(uuid: str) -> dict[int | None, int | None]:
    """Returns each process's memory on a GPU.

    The GPU is found by its UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES.
    """
    with contextlib.suppress(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory for process in running}
    return {}


def own_pid(before: set[int | None], after: set[int | None]) -> int | None:
    """Finds this process among NVML's.

    In a container NVML reports the host's ids, so ours is then the only one that is new.
    """
    if os.getpid() in after:
        return os.getpid()
    new = after - before
    return new.pop() if len(new) == 1 else None


def _status_bytes(field: str) -> int | None:
    status = Path("/proc/self/status")
    found = status.exists() and re.search(rf"^{field}:\s+(\d+) kB", status.read_text(), re.M)
    return int(found[1]) * 1024 if found else None


def _library_bytes() -> int:
    """Sums the resident pages of shared libraries.

    It reads line by line, since reading the whole map would raise the peak by several megabytes.
    """
    python = os.fsencode(os.path.realpath(sys.executable))
    total_kb, in_library = 0, False
    with Path("/proc/self/smaps").open("rb") as maps:
        for line in maps:
            if not line[:1].isupper():
                in_library = bool(LIBRARY.search(line)) or line.rstrip().endswith(python)
            elif in_library and line.startswith(b"Rss:"):
                total_kb += int(line.split()[1])
    return total_kb * 1024


def _mb(size_bytes: int) -> float | None:
    return round(size_bytes / MB, 3) if size_bytes > 0 else None
