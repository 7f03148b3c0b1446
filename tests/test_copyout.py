"""Test the methods and the rows of FSDP's copy-out."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from photofinish import InputError
from photofinish.cli.commands import main
from photofinish.processes.remote import Call
from photofinish.report.sections import sections
from photofinish.request import MADE_UP, Request
from photofinish.scenarios.copyout import layouts
from photofinish.scenarios.copyout.plan import judge
from photofinish.scenarios.copyout.workload import CopyOut, method_for

QUICK = {"scenario": "copyout", "batch_sizes": None, "parameters": (3,), "world_sizes": (8,)}
SHARDS = st.integers(0, 40) | st.integers(0, 9).map(lambda n: 16 * n) | st.integers(0, 20_000)
# Each output is given by its shard's size and its offset in its allocation, both in bytes.
OUTPUTS = st.lists(st.tuples(SHARDS, st.sampled_from([16, 16, 16, 8, 3])), min_size=1, max_size=5)


def check_copy(method, device, world_size, outputs, offset):
    """Compare a copy with each rank's bytes, and check that nothing beside an output changes."""
    sizes = [size for size, _ in outputs]
    gathered = np.random.default_rng(0).bytes(offset + world_size * sum(sizes) + 1)
    flat = torch.tensor(list(gathered), dtype=torch.uint8, device=device)[offset:-1]
    allocations = [flat.new_full([world_size * size + 32], 7) for size in sizes]
    views = [
        allocation[at : at + world_size * size].view(world_size, size)
        for allocation, (size, at) in zip(allocations, outputs, strict=True)
    ]
    copy = method_for(method, flat.view(world_size, sum(sizes)), views)
    for _ in range(2 if device == "cuda" else 1):
        for view in views:
            view.zero_()
        copy()
    starts = itertools.accumulate(sizes, initial=offset)
    for allocation, (size, at), start in zip(allocations, outputs, starts, strict=False):
        shards = (gathered[start + rank * sum(sizes) :][:size] for rank in range(world_size))
        assert allocation.cpu().numpy().tobytes() == b"\7" * at + b"".join(shards) + b"\7" * (
            32 - at
        )


def check_any_sizes(method, device, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from([1, 2, 3, 8]), OUTPUTS, st.sampled_from([0, 0, 1, 5]))
    def check(world_size, outputs, offset):
        check_copy(method, device, world_size, outputs, offset)

    check()
    check_copy(method, device, 1024, [(3, 16), (0, 16), (50, 16)], 0)
    check_copy(method, device, 2, [(size % 7, 16) for size in range(examples * 8)], 0)


@pytest.mark.parametrize("method", ["per-parameter", "split-cat", "foreach", "fused"])
def test_odd_unaligned_and_empty_sizes_are_right(method):
    check_any_sizes(method, "cpu", 15)


def test_the_kernel_is_right_for_odd_sizes_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = "import test_copyout; test_copyout.check_any_sizes('triton', 'cpu', 33)"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment, check=True
    )


@pytest.mark.gpu
def test_the_kernel_is_right_for_odd_sizes_on_a_gpu():
    check_any_sizes("triton", "cuda", 400)


@pytest.mark.gpu
def test_the_kernel_follows_an_output_that_moves_and_reaches_past_4_gb():
    flat = torch.empty(2, 2**31 + 24, dtype=torch.uint8, device="cuda").random_(256)
    outputs = [flat.new_zeros(2, size) for size in (5, 2**31 + 19)]
    (copy := method_for("triton", flat, outputs))()
    old, outputs[0].data = outputs[0].data, flat.new_zeros(2, 5)
    old.zero_()
    copy()
    assert (old.any(), torch.equal(torch.cat(outputs, 1), flat)) == (False, True)


@pytest.mark.quick
def test_rows_have_their_bytes_and_their_share_of_a_plain_copy(measure, tmp_path, capsys):
    out, options = tmp_path / "out.json", {"totals_gb": (0.001,), "dtypes": ("mixed",)}
    found = measure(MADE_UP, "fused", "tri*", out=out, **QUICK | options)
    plain, fused, kernel = found.rows
    assert (plain.share_of_copy, kernel.status, kernel.backend) == (1, "unavailable", "triton")
    assert (fused.scenario, fused.status, fused.gpu_ms) == ("copyout", "ok", None)
    assert fused.bytes == pytest.approx(1e6, rel=1e-3)
    assert fused.gb_per_s == pytest.approx(fused.bytes / fused.latency_ms.median / 1e6, rel=1e-3)
    assert fused.share_of_copy == fused.speedup.value
    (section,) = sections(found)
    assert section.groups[0].leaders == [fused]
    for kind in ("markdown", "html", "csv"):
        assert main(["report", str(out), "--format", kind]) == 0
        assert "3 parameters, 8 ranks, mixed, 0.001 GB" in capsys.readouterr().out
    assert [main(["compare", str(out), str(out)]), main(["pick", str(out)])] == [0, 2]
    assert "no winner" in capsys.readouterr().err


@pytest.mark.quick
def test_one_wrong_byte_makes_the_row_wrong():
    layout = layouts.Layout(shards=((5, "bfloat16"), (3, "uint8")), world_size=4, dtypes="mixed")
    workload = CopyOut(layout, "fused", torch.device("cpu"))
    workload.step()
    assert judge(workload.outputs())[1] is None
    workload._outputs[1][3, 2] ^= 1
    assert judge(workload.outputs())[1].startswith("1 of its 2 outputs")


def test_the_usual_sweep_spans_the_counts_ranks_types_and_totals():
    found = layouts.made_up(Request(models=()), "cuda")
    assert {(len(each.shards), each.world_size, each.dtypes) for each in found} == set(
        itertools.product([3, 9, 50, 54, 150], [8, 128, 1024], ["bf16", "mixed"])
    )
    totals = [each.bytes / 1e9 for each in found]
    assert [min(totals), max(totals)] == pytest.approx([0.035, 2.25], rel=1e-3)


def test_a_models_block_gives_the_shapes_padded_for_the_ranks(server):
    def blocks(**options):
        request = Request(models=(), scenario="copyout", dtypes=("bf16",), **options)
        call = Call(
            "photofinish.scenarios.copyout.prepare:prepare", ("llama2-7b", request, ["cpu"])
        )
        return server.call(call).layouts["cpu"]

    even, padded = blocks(world_sizes=(8, 1024))
    assert (len(even.shards), even.bytes) == (9, 2 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096))
    assert padded.bytes - even.bytes == 2 * 2 * (11 * 1024 - 11008) * 4096
    with pytest.raises(InputError, match="leave out --params"):
        blocks(parameters=(3,))


@pytest.mark.gpu
def test_every_method_is_measured_on_a_gpu(measure):
    found = measure(MADE_UP, devices=("cuda",), dtypes=("mixed",), **QUICK)
    assert [(row.backend, row.status) for row in found.rows] == [(m, "ok") for m in layouts.METHODS]
    assert all(row.gpu_ms > 0 < row.cpu_ms for row in found.rows)
