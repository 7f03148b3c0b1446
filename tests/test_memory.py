"""Test the memory meter on models of known size."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from photofinish.measure import memory, telemetry


def test_a_temporary_that_lives_for_one_call_is_seen(measure):
    """A meter that takes samples would miss memory that is freed between two of them."""
    (row,) = measure(":temporary_of_64_mb", "eager-fp32").rows
    assert 62 < row.memory_mb.process_peak < 76
    assert row.memory_mb.max_allocated is None
    assert row.memory_mb.idle > 100


def test_the_meter_does_not_count_itself(measure):
    (row,) = measure(":linear", "eager-fp32").rows
    assert row.memory_mb.process_peak < 4


def test_a_half_precision_row_holds_no_fp32_copy(measure):
    fp32, fp16 = measure(":weights_of_64_mb", "eager-fp16").rows
    assert 62 < fp32.memory_mb.process_peak < 76
    assert 30 < fp16.memory_mb.process_peak < 44


def test_the_dataset_is_not_counted(measure):
    (row,) = measure(":data_of_128_mb", "eager-fp32", examples="all", batch_sizes=(1,)).rows
    assert row.memory_mb.process_peak < 16


def test_nvml_is_asked_about_the_gpu_with_our_uuid(monkeypatch):
    """NVML ignores CUDA_VISIBLE_DEVICES, so with two GPUs an index could name the other one."""
    used = {"GPU-first": 111, "GPU-second": 222}
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", list(used).index)
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetComputeRunningProcesses",
        lambda index: [SimpleNamespace(pid=7, usedGpuMemory=list(used.values())[index])],
    )
    assert memory.process_bytes("GPU-second") == {7: 222}


def test_memory_that_nvml_cannot_give_is_unknown():
    assert memory.process_bytes("GPU-that-is-not-there") == {}


def test_a_driver_without_the_process_query_leaves_memory_unknown(monkeypatch):
    """The bindings raise this one error outside their own `NVMLError`."""
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: None)
    monkeypatch.setattr(pynvml, "nvmlLib", SimpleNamespace())
    assert memory.process_bytes("GPU-first") == {}


def test_every_reason_that_nvml_gives_for_a_slow_clock_has_a_name():
    known = pynvml.nvmlClocksThrottleReasonAll & ~pynvml.nvmlClocksThrottleReasonGpuIdle
    assert sum(telemetry.THROTTLES) & known == known


@pytest.mark.parametrize(
    ("before", "after", "ours"),
    [({-1}, {-1, -2, os.getpid()}, os.getpid()), ({-1}, {-1, -2}, -2), (set(), {-1, -2}, None)],
    ids=["own id", "host's id", "ambiguous"],
)
def test_our_process_is_found_in_a_container_or_left_unknown(before, after, ours):
    assert memory.own_pid(before, after) == ours
