import json

import pytest
from rows import final, results, row, save
from scipy.stats import binomtest

from photofinish.cli.commands import main
from photofinish.errors import RowFailure
from photofinish.report.pick import PickOptions, pick
from photofinish.report.sections import sections
from photofinish.results.schema import Interval, Latency, Memory, Probe, Quality
from photofinish.runs.batch_search import search


def picked(*rows, finals=(), **pick_options):
    return pick(sections(results(*rows, finals=finals))[0], PickOptions(**pick_options))


def scored(count, low=0.0, **fields):
    change = Interval(value=0, low=low, high=-low)
    return row("int8", quality=Quality(examples=count, f1=0.9, f1_change=change, **fields))


def test_each_faster_row_gets_the_reason_why_it_lost():
    chosen = picked(
        row("base"),
        row("fair", 2, latency_ms=Latency(median=6, p99=7)),
        row("beaten", 2.1, latency_ms=Latency(median=5.7, p99=7)),
        row("spiky", 3, latency_ms=Latency(median=4, p99=20)),
        row("large", 4, latency_ms=Latency(median=3, p99=4), memory_mb=Memory(process_peak=900)),
        row("blind", 5, latency_ms=Latency(median=2.4, p99=4), memory_mb=Memory()),
        row("lossy", 6, f1=0.85),
        row("nan", 8, status="wrong", reason="non-finite outputs"),
        finals=[final("beaten", "fair", "fair")],
        max_p99_ms=10,
        max_memory_mb=500,
    )
    assert chosen.backend == "fair"
    assert [(each.backend, why) for each, why in chosen.lost] == [
        ("nan", "wrong: non-finite outputs"),
        ("lossy", "loses 0.0500 of F1, and the limit is 0.01"),
        ("blind", "its peak memory is unknown, and the limit is 500 MB"),
        ("large", "its peak memory is 900 MB, and the limit is 500 MB"),
        ("spiky", "its p99 latency is 20.0 ms, and the limit is 10 ms"),
        ("beaten", "lost the final, a tie-break, to fair"),
    ]


def test_a_cuda_graph_that_loses_to_a_quicker_one_is_told_so():
    def graph(name, speedup, median_ms):
        return row(name, speedup, latency_ms=Latency(median=median_ms), ran={"cuda_graph": True})

    eager = row("eager", 5, latency_ms=Latency(median=2.5))
    chosen = picked(row("base"), eager, graph("quick", 3, 2), graph("slow", 2, 2.4))
    assert chosen.backend == "eager"
    assert [(each.name, why) for each, why in chosen.lost] == [
        ("slow", "quick takes less time, which decides between CUDA graphs")
    ]


def test_the_findings_name_the_baseline_and_what_the_memory_is_on_top_of():
    memory = Memory(process_peak=47.7, idle=600)
    text = str(picked(row("eager-fp32", id="base"), row("a", 2, memory_mb=memory)))
    assert "2.00× (1.98–2.02) as fast as the baseline, eager PyTorch in FP32" in text
    assert "47.7 MB, on top of 600 MB for Python and its libraries" in text


def test_throughput_takes_the_largest_batch_that_meets_the_latency_limit():
    rows = [
        row(
            "base",
            id=str(size),
            baseline_id=str(size),
            batch_size=size,
            latency_ms=Latency(median=ms),
        )
        for size, ms in ((1, 2), (8, 8), (64, 32))
    ]
    assert picked(*rows).batch_size == 1
    assert picked(*rows, objective="throughput").batch_size == 64
    assert picked(*rows, objective="throughput", max_latency_ms=10).batch_size == 8
    assert picked(*rows, batch_size=8).batch_size == 8


def test_close_leaders_are_too_close_to_call():
    chosen = picked(row("base"), row("a", 3), row("b", 2.9), finals=[final("a", "b", None)])
    assert ([each.backend for each in chosen.tied], chosen.lost) == (["b"], [])
    assert "Too close to call with b" in str(chosen)


def test_without_a_p99_the_slowest_call_stands_in_and_that_is_said():
    few = row("base", latency_ms=Latency(median=2, rounds=[[2, 2], [2, 9]]))
    assert not picked(few, max_p99_ms=8)
    assert "4 calls are too few for a p99" in str(picked(few, max_p99_ms=9))


@pytest.mark.parametrize(
    ("count", "low", "doubted"),
    [(100, 0, True), (300, 0, False), (900, -0.02, True), (900, -0.009, False)],
)
def test_too_few_examples_cannot_vouch_for_the_f1_limit(count, low, doubted):
    assert ("too few to vouch" in str(picked(scored(count, low)))) == doubted


def test_agreement_is_doubted_by_wilsons_bound_and_f1_where_it_is_chance():
    least = binomtest(199, 200).proportion_ci(method="wilson").low
    unlabelled = row("base", quality=Quality(examples=200, agreement=0.995))
    assert f"it may be {least:.1%}" in str(picked(unlabelled))
    assert "--label-map" in str(picked(scored(900, beats_chance=False)))


def test_the_command_gives_json_and_its_exit_status(tmp_path, capsys):
    path = save(tmp_path / "a.json", row("base"), row("a", 2), row("b", 4, f1=0.85))
    assert main(["pick", path, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["backend"], [each["backend"] for each in found["lost"]]) == ("a", ["b"])
    assert main(["pick", path, "--max-f1-drop=0.1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["backend"] == "b"
    assert main(["pick", path, "--max-latency-ms=1"]) == 1
    assert "no row meets the limits" in capsys.readouterr().out
    for option in ("--batch-size=5", "--model=other", "--backends=onnx-*", f"--export={tmp_path}"):
        assert main(["pick", path, option]) == 2


def test_the_search_finds_the_knee_and_closes_in_on_the_largest_batch():
    def probe(size, earlier):
        if size > 1000:
            raise RowFailure("oom", "no memory")
        return Probe(batch_size=size, throughput=size / (0.001 + size * 1e-4))

    found = search("net", "cuda", probe)
    # The throughput is within a tenth of its best from a batch of about 82.
    assert (found.knee, found.largest) == (128, 960)
    assert found.limit == "batch 1,024 is oom: no memory"


def test_automatic_batch_sizes_stop_where_memory_does(measure):
    found = measure(":fits_100", "eager-fp32", batch_sizes="auto")
    (searched,) = found.searches
    assert (searched.largest, "is oom" in searched.limit) == (96, True)
    assert [each.batch_size for each in found.rows] == sorted({1, searched.knee, 96})


@pytest.mark.gpu
def test_automatic_batch_sizes_fill_a_gpu(measure):
    found = measure(":a_gigabyte_an_example", "eager-fp32", batch_sizes="auto", devices=("cuda",))
    gigabytes = found.machines["m1"].gpu_memory_mb / 1024
    assert 0.75 * gigabytes < found.rows[-1].batch_size < gigabytes
    assert {each.status for each in found.rows} == {"ok"}
