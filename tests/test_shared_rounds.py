"""Test how a run saves time: shared rounds, scoring once, builds side by side, and a budget."""

import os
import time
from dataclasses import replace

import pytest
import rows as made

from photofinish.cli import commands, parser
from photofinish.errors import OutOfTime, RowFailure
from photofinish.measure import clock, finals, paired_group
from photofinish.measure.builds import Builds
from photofinish.measure.options import MeasureOptions, deadline_after
from photofinish.measure.progress import Progress
from photofinish.processes.parallel import call_side_by_side
from photofinish.processes.remote import Call
from photofinish.request import Request
from photofinish.results import ranking, stats
from photofinish.results.schema import Quality, read_results
from photofinish.results.writer import ResultFile
from photofinish.runs.run import check, jobs_for


def test_a_speedup_is_the_ratio_of_the_two_times_in_the_table(measure):
    baseline, *variants = measure(":linear", "torchscript-fp32", "onnx-fp32", min_rounds=4).rows
    for row in variants:
        assert len(row.latency_ms.rounds) == len(baseline.latency_ms.rounds) == 4
        assert row.speedup.baseline_ms == baseline.latency_ms.median
        ratio = baseline.latency_ms.median / row.latency_ms.median
        assert row.speedup.low < row.speedup.value == pytest.approx(ratio, rel=1e-4)
        assert row.speedup.value < row.speedup.high


@pytest.mark.quick
def test_a_speedup_lies_in_its_interval_even_if_the_medians_fall_in_different_rounds():
    baseline, variant = [[2.0], [2.0], [6.0], [6.0], [6.0]], [[1.0], [1.0], [1.9], [3.0], [3.0]]
    speedup = stats.across_processes(stats.paired_speedup(baseline, variant))
    assert speedup.low < 2 < speedup.value == pytest.approx(6 / 1.9, rel=1e-4)
    assert speedup.value < speedup.high


def test_a_row_that_lost_every_shared_round_by_far_gets_no_final(measure):
    results = measure(":linear", "faulty-slow", examples=4, min_rounds=4, final_pairs=None)
    baseline, slow = results.rows
    assert (baseline.slower_than, slow.slower_than) == ([], [baseline.id])
    assert (results.finals, ranking.leaders(results.rows, [], results.limits)) == ([], [baseline])


@pytest.mark.quick
def test_rows_get_no_final_if_a_much_faster_one_only_needs_real_data(tmp_path):
    """There is no server, so a final that was held would raise."""
    shared = {"params": {"dataset": ranking.STAND_INS[2]}}
    same, near = (Quality(examples=128, agreement=share) for share in (1, 0.95))
    found = made.results(
        made.row("base", quality=same, **shared),
        *(made.row(name, 2, quality=same, slower_than=["int8"], **shared) for name in "ab"),
        made.row("int8", 6, quality=near, **shared),
    )
    file, jobs = ResultFile(tmp_path / "run.json", found), {each.id: None for each in found.rows}
    assert len(ranking.leaders(found.rows, [], found.limits)) == 2
    finals.hold_finals(jobs, None, None, file, MeasureOptions(), Progress())
    assert file.finals == []


def test_rows_that_do_not_fit_together_each_take_turns_with_the_baseline(measure, monkeypatch):
    monkeypatch.setattr(paired_group, "FREE_MEMORY_FACTOR", 1e15)
    rows = measure("digits", "eager-bf16", "faulty-none").rows
    assert [(row.status, row.speedup.paired) for row in rows] == [("ok", True)] * 3
    assert len(rows[2].ran["others"]) == 1


def test_a_row_that_crashes_in_the_rounds_leaves_the_others_their_shared_rounds(measure):
    baseline, crashed, other = measure(":linear", "faulty-late", "faulty-none").rows
    assert [row.status for row in (baseline, crashed, other)] == ["ok", "failed", "ok"]
    assert other.speedup.baseline_ms == baseline.latency_ms.median


def test_only_a_variant_that_repeats_its_outputs_is_scored_once(measure):
    """Dynamic INT8 takes its scales from the whole batch, so its outputs depend on the size."""
    options = {"batch_sizes": (2, 16), "examples": 128}
    rows = measure("digits", "torchscript-fp32", "dynamic-int8", "faulty-last", **options).rows
    assert [row.scored_at_batch_size for row in rows] == [None] * 4 + [2, 2, None, None]
    assert rows[5].quality == rows[1].quality
    assert (rows[3].status, rows[7].status) == ("ok", "wrong")


def test_a_thorough_run_scores_every_row(measure):
    rows = measure(":linear", "eager-fp32", batch_sizes=(2, 16), examples=128, thorough=True).rows
    assert [row.scored_at_batch_size for row in rows] == [None, None]


@pytest.mark.quick
def test_typed_counts_replace_those_of_a_thorough_run():
    def counts(*flags):
        options = parser.measure_options_of(parser.parser().parse_args(["run", "digits", *flags]))
        return options.min_rounds, options.final_pairs, options.row_budget_ms

    assert counts("--thorough") == (5, 5, 3000)
    assert counts("--thorough", "--rounds=9", "--final-pairs=0") == (9, 0, 3000)
    assert counts("--final-pairs=3")[:2] == (None, 3)


@pytest.mark.quick
@pytest.mark.parametrize(("scored_ms", "more"), [([90, 25, 25, 25, 25], False), ([90, 50], True)])
def test_scoring_calls_that_have_settled_are_warm_up_enough(scored_ms, more):
    class Counter(list):
        def step(self):
            self.append(time.sleep(0.025))

        def wait(self):
            pass

    clock.warm_up(calls := Counter(), scored_ms)
    assert bool(calls) == more


def test_calls_side_by_side_run_at_once_and_fail_alone(server, tmp_path):
    """Opening a pipe blocks until its other end is opened, so these two need each other."""
    os.mkfifo(pipe := tmp_path / "pipe")
    calls = [Call("os:open", (pipe, mode)) for mode in (os.O_RDONLY, os.O_WRONLY)]
    calls += [Call("time:sleep", (3600,)), Call("os:_exit", (3,)), Call("math:sqrt", (9,))]
    *opened, hung, died, root = call_side_by_side(server, calls, timeout_s=2, max_workers=2)
    assert all(isinstance(each, int) for each in opened)
    assert isinstance(hung, RowFailure)
    assert (hung.status, died.status, root) == ("timeout", "failed", 3)


def test_variants_that_are_built_side_by_side_share_one_export(server, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text("from torch import nn\nbuild = lambda: nn.Linear(7, 5)\n")
    options = {"backends": ("onnx-fp32",), "batch_sizes": (1, 2), "devices": ("cpu",)}
    request = Request(models=(f"{tmp_path}/model.py:build",), input_shape=(7,), **options)
    (name,), devices, machine = check(request, server)
    jobs = jobs_for(name, request, devices, machine, server, tmp_path)
    monkeypatch.setattr("photofinish.measure.builds.BUILD_BYTES", 1)
    (builds := Builds(server, 600)).start_with(jobs, cores=8)
    # With no time left, only what is built already can be had.
    with server.until(0):
        _, first, _, second = map(builds.get, jobs)
    assert first.artifact == second.artifact
    assert first.artifact.is_dir()


def test_a_step_past_the_deadline_ends_its_worker(server):
    with server.spawn() as worker, server.until(deadline_after(0.5)), pytest.raises(OutOfTime):
        worker.call(Call("time:sleep", (3600,)))
    assert not worker.alive


def test_a_time_budget_leaves_out_what_is_too_slow(shared_server, tmp_path, monkeypatch):
    """The hanging variant's share of the budget is 2 s, and the last one may take the rest."""
    monkeypatch.setattr(paired_group, "VARIANT_SHARE", 0.002)
    options = ["--backends=faulty-hangs,faulty-none", "--batch-sizes=1", "--time-budget=1000"]
    options += ["--device=cpu", "--examples=16", "--final-pairs=0", "--iterations=4"]
    assert commands.main(["run", "digits", *options, f"--out={tmp_path / 'run.json'}"]) == 0
    baseline, hung, other = read_results(tmp_path / "run.json").rows
    assert (hung.status, hung.left_out, other.left_out) == ("timeout", True, False)
    assert other.speedup.baseline_ms == baseline.latency_ms.median
    assert [sum(map(len, row.latency_ms.rounds)) for row in (baseline, other)] == [4, 4]


@pytest.mark.quick
def test_a_final_that_the_budget_cuts_short_is_not_called_a_tie():
    def ratio(pair):
        if pair == 3:
            raise OutOfTime
        return [1.05, 1.12, 1.09][pair]

    with pytest.raises(OutOfTime):
        finals.until_settled("a", "b", ratio)


def test_the_last_variant_leaves_time_for_the_rows_that_are_loaded(measure, monkeypatch):
    """The budget starts with the group, so that no slow machine can spend it on preparing."""
    start = paired_group.PairedGroup.__init__

    def start_with_budget(self, loader, server, file, options, *more):
        server.deadline = deadline_after(10)
        start(self, loader, server, file, replace(options, deadline=server.deadline), *more)

    monkeypatch.setattr(paired_group.PairedGroup, "__init__", start_with_budget)
    baseline, hung = measure(":linear", "faulty-hangs", conditions=True).rows
    assert (baseline.status, hung.left_out) == ("ok", True)


def test_a_time_budget_that_fits_nothing_says_so(shared_server, capsys):
    assert commands.main(["run", "digits", "--time-budget=0.001"]) == 1
    assert "raise --time-budget" in capsys.readouterr().err
