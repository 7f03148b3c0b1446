"""Test that a fault costs only its own row, and that no process outlives a run."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from photofinish.processes.remote import Call
from photofinish.runs.server import start_server
from photofinish.system import machine


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("segfault", "failed", "SIGSEGV"),
        ("killed", "failed", "SIGKILL"),
        ("exits", "failed", "code 3"),
        ("raises", "failed", "ValueError"),
        ("hangs", "timeout", "--timeout"),
        ("oom", "oom", "allocate"),
    ],
)
def test_a_fault_costs_one_row(measure, fault, status, reason):
    """A worker that dies or hangs must not stop the run. No fault occurs at batch size 2."""
    results = measure(":linear", f"faulty-{fault}", "faulty-none", batch_sizes=(1, 2), timeout_s=4)
    assert [row.status for row in results.rows] == ["ok", status, "ok", "ok", "ok", "ok"]
    assert reason in results.rows[1].reason
    assert "\n" not in results.rows[1].reason
    assert results.rows[1].latency_ms is None


def test_scoring_that_cannot_end_in_time_stops_at_once(measure):
    row = measure("digits", "faulty-slow", examples="all", batch_sizes=(1,), timeout_s=100).rows[1]
    assert row.status == "timeout"
    assert "lower --examples" in row.reason


def test_variants_that_do_not_fit_beside_the_baseline_run_after_it(measure):
    _, alone, paired = measure(":linear", "faulty-crowded", "faulty-none").rows
    assert (alone.status, alone.speedup.paired, alone.speedup.round_ratios) == ("ok", False, [])
    assert (paired.speedup.paired, len(paired.speedup.round_ratios)) == (True, 2)


@pytest.mark.quick
def test_without_a_baseline_no_row_passes_unchecked(measure):
    baseline, variant = measure(":broken", "faulty-none").rows
    assert (baseline.status, variant.status) == ("failed", "failed")
    assert "nothing to check it against" in variant.reason


def test_a_variant_is_still_checked_at_a_batch_too_large_for_the_baseline(measure):
    """The model's FP32 needs are so large that both rows would be skipped without `force`."""
    options = {"batch_sizes": (1, 8), "preflight": True, "force": True}
    *_, baseline, half = measure(":fits_in_16_bits_only", "eager-fp16", **options).rows
    assert (baseline.status, half.status, half.speedup) == ("oom", "ok", None)
    assert 0 < half.quality.output_error < 0.01


def test_the_rows_that_wait_for_their_rounds_are_suspended(measure):
    last = measure(":linear", "eager-bf16", "faulty-none").rows[2]
    assert last.ran["others"] == [psutil.STATUS_STOPPED] * 2


def test_the_server_has_started_no_thread_and_no_cuda(server):
    with server.spawn() as worker:
        assert psutil.Process(worker.pid).parent().num_threads() == 1
        assert not worker.call(Call("torch.cuda:is_initialized"))


def test_a_model_that_asks_for_cuda_is_not_slowed_by_the_servers_settings(server):
    assert server.call(Call("os:getenv", ("PYTORCH_NVML_BASED_CUDA_CHECK",))) is None


@pytest.mark.parametrize("threads", [1, 3])
def test_every_runtime_gets_the_same_thread_count(measure, threads):
    """Left alone, each runtime sizes its thread pool by its own count of the host's cores."""
    _, pytorch, onnx = measure(":linear", "faulty-none", "onnx-fp32", threads=threads).rows
    assert pytorch.ran["threads"] == onnx.ran["threads"] == onnx.params["threads"] == threads


def test_usable_cores_follow_the_affinity():
    """More threads than the process has cores would compete with each other."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert machine.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(
    ("memberships", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "350000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "2:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
    ],
)
def test_a_container_quota_limits_the_cores(tmp_path, memberships, files, cores):
    """A container sees all of its host's cores, but may use only its quota of them."""
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.quota_cores(tmp_path, memberships) == cores


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_keeps_its_rows_and_leaves_no_process(start_cli, tmp_path, stop, status):
    out = tmp_path / "out.json"
    options = ["--device=cpu", "--backends=faulty-hangs", "--batch-sizes=2,3", "--examples=16"]
    run = start_cli("run", "digits", *options, "--out", out)
    for line in run.stderr:
        if "batch 2" in line:
            break
    # Wait for the server, the suspended baseline and at least one more worker.
    while len(family := psutil.Process(run.pid).children(recursive=True)) < 3:
        assert run.poll() is None
        time.sleep(0.05)
    run.send_signal(stop)
    errors = run.communicate(timeout=60)[1]
    assert run.returncode == status, errors
    assert "Traceback" not in errors
    _, alive = psutil.wait_procs(family, timeout=5)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert [row["status"] for row in json.loads(out.read_text())["rows"]] == ["ok", "ok"]


def test_an_interrupt_while_the_command_line_is_imported_gives_no_traceback(tmp_path):
    (tmp_path / "msgspec.py").write_text("raise KeyboardInterrupt")
    command = [sys.executable, "-m", "photofinish", "doctor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


def test_an_interrupt_inside_a_request_for_a_worker_stays_an_interrupt(monkeypatch, capfd):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), start_server() as server, server.spawn() as first:
        monkeypatch.setattr("socket.send_fds", interrupt)
        server.spawn()
    assert not psutil.pid_exists(first.pid)
    assert "Traceback" not in capfd.readouterr().err
