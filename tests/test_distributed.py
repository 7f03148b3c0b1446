"""Test training under DDP and FSDP, with several processes on one host."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import language
import numpy as np
import psutil
import pytest
from conftest import ROOT
from rows import results, row

from photofinish.measure.diagnosis import diagnose
from photofinish.processes.remote import Call
from photofinish.report.markdown import report
from photofinish.report.pick import PickOptions, pick
from photofinish.report.sections import sections
from photofinish.results.schema import Interval, Latency, Memory, Rank, Scaling, read_results
from photofinish.results.stats import medians
from photofinish.scenarios.training.figures import with_efficiency


@pytest.fixture
def train(measure):
    return lambda *arguments, **options: measure(
        *arguments, scenario="training", **{"preflight": True} | options
    )


def scaled(share=0.1, low=0.05):
    ranks = [Rank(host="a", alone_ms=9, memory_mb=Memory())] * 4
    exposed = Interval(value=share, low=low, high=0.9)
    return Scaling(exposed_ms=12 * share, exposed_share=exposed, slowest_rank=0, ranks=ranks)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_reach_the_weights_of_one_process_with_twice_the_batch(
    server, tmp_path, strategy
):
    def weights(worker, *arguments):
        return worker.call(
            Call("real_steps:weights_after_steps", (*arguments, str(tmp_path / "store")))
        )

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        alone, half, *ranks = (stack.enter_context(server.spawn(60)) for _ in range(4))
        expected, unshared = weights(alone, None, 0, 1), weights(half, None, 0, 2)
        found = list(pool.map(weights, ranks, [strategy] * 2, [0, 1], [2, 2]))
    for ours, theirs in zip([*found[0], *found[1]], expected * 2, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert np.abs(unshared[0] - expected[0]).max() > 1e-2


def test_distributed_rows_count_every_ranks_samples(train, tmp_path):
    options = {"random_weights": True, "seq_len": (12,), "strategies": ("ddp", "fsdp")}
    found = train(language.folder("llama", tmp_path), processes=(2, 65), **options)
    plain, ddp, too_many, fsdp, _ = found.rows
    assert (too_many.status, too_many.backend) == ("unavailable", "eager-fp32+ddp65")
    assert (fsdp.ran["sharded_blocks"], ddp.ran["find_unused_parameters"]) == (2, False)
    for each in (ddp, fsdp):
        assert (each.status, each.ran["collectives"], each.params["world_size"]) == (
            "ok",
            "gloo",
            2,
        )
        assert each.quality.losses == pytest.approx(plain.quality.losses, rel=1e-3)
        assert each.throughput == pytest.approx(2 * 4 * 1e3 / each.latency_ms.median, rel=1e-3)
        # The baseline's median lies among those of its rounds, which the ratios give back.
        theirs = np.multiply(each.speedup.round_ratios, medians(each.latency_ms.rounds)) / 2
        assert 0.99 * theirs.min() <= each.speedup.baseline_ms <= 1.01 * theirs.max()
        assert each.scaling.efficiency.value == pytest.approx(each.speedup.value / 2, rel=1e-3)
        assert [rank.memory_mb.process_peak > 0 for rank in each.scaling.ranks] == [True, True]
    assert "exposed communication" in report(sections(found))


def test_a_rank_that_dies_or_fails_ends_its_row_and_a_slow_one_is_named(train, server):
    found = train(":troubled_rank", processes=(2,), batch_sizes=(3, 5, 6), advice=False)
    killed, raised, slow = found.rows[1::2]
    assert [each.status for each in found.rows[::2]] == ["ok"] * 3
    assert (killed.status, raised.status, slow.status) == ("failed", "failed", "ok")
    assert killed.reason.startswith("rank 1: the worker was ended by SIGKILL")
    assert raised.reason == "rank 1: AssertionError: five is too many"
    assert (slow.scaling.slowest_rank, slow.scaling.ranks[1].alone_ms >= 50) == (1, True)
    assert psutil.Process(server._process.pid).children() == []


@pytest.mark.slow
def test_under_torchrun_two_nodes_write_one_file(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    nodes = []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        shutil.copy(ROOT / "tests/plugins/own_models.py", folder)
        command = f"""torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr 127.0.0.1
            --master-port {port} -m photofinish train own_models.py:troubled_rank --device cpu
            --batch-sizes 3,4 --iterations 4 --warmup 8 --threads 1 --final-pairs 0 --no-advice
            --out run.json"""
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        nodes.append(
            subprocess.Popen([sys.executable, "-m", *command.split()], cwd=folder, env=environment)
        )
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    _, killed, _, spread = read_results(tmp_path / "0/run.json").rows
    assert killed.reason.startswith("rank 1: the worker was ended by SIGKILL")
    assert (spread.backend, spread.status, len(spread.scaling.ranks)) == (
        "eager-fp32+ddp2",
        "ok",
        2,
    )
    assert not (tmp_path / "1/run.json").exists()


@pytest.mark.quick
def test_efficiency_is_against_the_same_variant_in_one_process():
    four = {
        "scenario": "training",
        "params": {"strategy": "ddp", "world_size": 4},
        "scaling": scaled(),
    }
    spread, alone = row("bf16+ddp4", 6.0, **four), row("bf16", 2.0, scenario="training")
    found = with_efficiency(spread, alone).scaling.efficiency
    assert found.value == 0.75
    assert found.high == pytest.approx(0.75 * 1.01 ** np.sqrt(2), rel=1e-3)


def test_a_longer_step_wins_on_throughput_if_it_has_more_ranks_and_costs_more_gpus():
    common = {"scenario": "training", "device": "cuda", "epoch_s": 3600}
    four = {
        "params": {"strategy": "ddp", "world_size": 4},
        "latency_ms": Latency(median=16),
        "scaling": scaled(),
    }
    rows = row("base", **common), row("ddp4", 3.0, **four | common)
    (section,) = sections(results(*rows), prices={"": 2.0})
    chosen = pick(section, PickOptions())
    assert (chosen.backend, chosen.tied, "1,000 samples/s" in str(chosen)) == ("ddp4", [], True)
    assert list(map(section.cost_per_epoch, rows)) == pytest.approx([2, 8])


@pytest.mark.parametrize(
    ("share", "low", "bound"), [(0.4, 0.3, "communication"), (0.4, 0, None), (0.1, 0.05, None)]
)
def test_a_clear_and_large_share_of_exposed_communication_is_the_bound(share, low, bound):
    found = diagnose(row("ddp4", scaling=scaled(share, low)))
    assert (found and found.bound) == bound


@pytest.mark.gpu
def test_ddp_and_fsdp_run_on_nccl(train, tmp_path):
    options = {
        "random_weights": True,
        "devices": ("cuda",),
        "seq_len": (12,),
        "strategies": ("ddp", "fsdp"),
    }
    found = train(language.folder("llama", tmp_path), "eager-fp16", processes=(1,), **options)
    assert [each.status for each in found.rows] == ["ok"] * 4
    for each in found.rows[2:]:
        assert (each.ran["collectives"], each.scaling.efficiency is None) == ("nccl", False)
        assert each.quality.losses == pytest.approx(found.rows[1].quality.losses, rel=1e-2)
