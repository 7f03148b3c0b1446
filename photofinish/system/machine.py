"""Describes this machine's hardware. Only a worker should call the functions that query a GPU."""

import contextlib
import functools
import math
import os
import platform
from pathlib import Path

import psutil
import pynvml
import torch

from photofinish.errors import one_line
from photofinish.results.schema import MB, Machine
from photofinish.system.packages import versions


def describe(gpu: str | None) -> Machine:
    """Describe this machine. `gpu` is the CUDA device that the run uses, if any."""
    found = dict(versions())
    name = memory_mb = None
    if gpu and not missing_device(gpu):
        properties = torch.cuda.get_device_properties(gpu)
        name, memory_mb = properties.name, properties.total_memory // MB
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            found["driver"] = pynvml.nvmlSystemGetDriverVersion()
    return Machine(
        cpu=_cpu_field("model name") or platform.processor() or platform.machine(),
        cpu_features=[
            f
            for f in cpu_flags()
            if f.startswith(("avx2", "avx512f", "amx_", "asimddp")) or f.endswith(("vnni", "bf16"))
        ],
        cores=usable_cores(),
        gpu=name,
        gpu_memory_mb=memory_mb,
        system=f"{platform.system()} {platform.machine()}",
        versions=found,
    )


def missing_device(device: str) -> str | None:
    """Return why PyTorch cannot use the device, or None if it can."""
    if device == "cpu":
        return None
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA support"
    count = torch.cuda.device_count()
    if count == 0:
        return "PyTorch finds no NVIDIA GPU"
    if (torch.device(device).index or 0) >= count:
        return f"there is no {device}: PyTorch finds {count} GPU(s), counted from 0"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"PyTorch cannot start CUDA {torch.version.cuda} ({one_line(error)}); update the driver"
        )
    return None


def cpu_flags() -> list[str]:
    return sorted((_cpu_field("flags") or _cpu_field("Features")).split())


def has_native_bf16() -> bool:
    """Return whether the CPU multiplies BF16 itself, with AVX-512, AMX or Arm's instructions."""
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(cpu_flags())


def usable_cores() -> int:
    """Count the physical cores, limited by this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False), os.cpu_count()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
        limits.append(quota_cores(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup").read_text()))
    return min((limit for limit in limits if limit), default=1)


def quota_cores(mount: Path, memberships: str) -> int | None:
    """Return the tightest CPU quota of a process's cgroups (version 1 or 2) and their parents."""
    quotas = []
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = mount / ("cpu" if controllers else "") / level
            if (folder / files[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    quotas.append(max(1, math.floor(int(quota) / int(period))))
    return min(quotas, default=None)


@functools.cache
def _cpu_field(name: str) -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""
