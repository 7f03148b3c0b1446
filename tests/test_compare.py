import dataclasses
import json

import numpy as np
import pytest
from rows import results, row, save

from photofinish.cli.commands import main
from photofinish.report import compare
from photofinish.results.schema import Machine, Memory, Quality
from photofinish.results.stats import latency


def timed(seed, slowdown=1.0, machine=1.0, noise=0.02, **fields):
    """Rounds on a machine whose speed wanders, which the yardstick feels too."""
    rng = np.random.default_rng(seed)
    speeds = machine * rng.lognormal(0, noise, 20)
    process = rng.lognormal(0, 0.01)
    rounds = [10 * slowdown * process * each * rng.lognormal(0, 0.02, 10) for each in speeds]
    return row("base", latency_ms=latency(rounds), yardstick_ms=speeds.tolist(), **fields)


def findings(old, new):
    (change,) = compare.changes(results(old), results(new), 5)
    return change.regressions


@pytest.mark.parametrize("noise", [0.005, 0.05])
def test_equal_models_pass_and_one_15_percent_slower_is_caught(noise):
    for seed in range(0, 100, 2):
        old = timed(seed, noise=noise)
        assert findings(old, timed(seed + 1, noise=noise)) == []
        assert findings(old, timed(seed + 1, 1.15, noise=noise)) == ["slower"]


def test_a_slower_machine_is_not_a_slower_model_and_the_doubt_is_said(tmp_path, capsys):
    paths = [
        save(tmp_path / f"{n}.json", timed(n, machine=speed)) for n, speed in enumerate((1, 1.3))
    ]
    assert main(["compare", *paths]) == 0
    assert "could hide a slowdown" in capsys.readouterr().out


def test_memory_f1_and_status_regress_beyond_their_noise():
    def scored(f1, examples=100):
        return timed(0, quality=Quality(examples=examples, f1=f1), params={"data": examples})

    assert findings(timed(0), timed(0, memory_mb=Memory(process_peak=110))) == []
    assert findings(timed(0), timed(0, memory_mb=Memory(process_peak=130))) == ["more memory"]
    assert findings(scored(0.9), scored(0.895)) == []
    assert findings(scored(0.9), scored(0.87)) == ["lower F1"]
    assert findings(scored(0.9), scored(0.87, examples=120)) == []
    crashed = row("base", status="failed", reason="it crashed", latency_ms=None, quality=None)
    assert findings(timed(0), crashed) == ["now failed: it crashed"]


def test_the_command_exits_with_1_on_a_regression_and_2_with_nothing_in_common(tmp_path, capsys):
    old, new = save(tmp_path / "a.json", timed(0)), save(tmp_path / "b.json", timed(1, 1.15))
    assert main(["compare", old, new]) == 1
    assert "**slower**" in capsys.readouterr().out
    assert main(["compare", new, old]) == main(["compare", old, new, "--fail-above=20"]) == 0
    assert main(["compare", old, save(tmp_path / "c.json", row("other"))]) == 2


def test_differences_in_the_environment_and_rows_without_a_match_are_noted():
    old = results(timed(0), row("gone"))
    upgraded = {"m1": Machine(cpu="A CPU", versions={"torch": "9"})}
    new = dataclasses.replace(results(timed(1, params={"weights": "b"})), machines=upgraded)
    text = compare.report(compare.changes(old, new, 5), old, new, rematched=False)
    for note in ("torch was None, and is 9", "differs in the weights", "only in OLD, such as gone"):
        assert note in text
    assert "NEW lacks 1 of OLD's rows" in text
    assert compare.comparable_here(compare.matched(old, new), old, new) == []


def test_a_median_that_doubles_is_slower_even_if_some_calls_stay_fast():
    rounds = [[10.0, 10.0, *[20.0 + index / 100] * 8] for index in range(10)]
    assert findings(timed(0), row("base", latency_ms=latency(rounds))) == ["slower"]


def compared(tmp_path, capsys, old, new):
    """Returns the command's exit status and output. Each side is its rows and its request."""
    for name, (rows, request) in (("old", old), ("new", new)):
        rows = [dataclasses.replace(each, request="r") for each in rows]
        whole = dataclasses.replace(results(*rows), requests={"r": request})
        (tmp_path / name).write_text(json.dumps(dataclasses.asdict(whole)))
    status = main(["compare", str(tmp_path / "old"), str(tmp_path / "new")])
    return status, capsys.readouterr().out


@pytest.mark.parametrize(
    ("before", "after", "asked", "lost"),
    [
        (["cat", "dog"], ["cat"], ["cat", "dog"], True),
        (["dog"], ["cat"], ["cat", "dog"], True),
        (["dog"], ["cat"], ["cat"], False),
        (["cat"], ["cat", "dog"], ["cat", "dog"], False),
    ],
    ids=["one of two", "another survivor", "renamed", "added"],
)
def test_a_lost_model_fails_and_is_named(tmp_path, capsys, before, after, asked, lost):
    old, new = (
        ([timed(0, model=name, id=name) for name in names], {"models": asked})
        for names in (before, after)
    )
    status, text = compared(tmp_path, capsys, old, new)
    assert (status, "dog is lost" in text, "No regression" in text) == (lost, lost, not lost)


@pytest.mark.parametrize(
    ("options", "status"), [({}, 1), ({"backends": ["base"]}, 0), ({"batch_sizes": [4]}, 0)]
)
def test_a_missing_row_fails_unless_a_subset_was_asked_for(tmp_path, capsys, options, status):
    old = [timed(0), row("fast", batch_size=8)], {"models": ["net"]}
    found, text = compared(tmp_path, capsys, old, ([timed(0)], {"models": ["net"]} | options))
    assert (found, "net has lost fast on cpu at batch 8" in text) == (status, status)


@pytest.mark.parametrize(
    ("before", "after", "regressed"),
    [
        ({"items": "a"}, {"items": "a", "dataset": "moved"}, True),
        ({"items": "a"}, {"items": "b"}, False),
        ({}, {"items": "a"}, True),
        ({}, {}, True),
        ({}, {"dataset": "other"}, False),
    ],
)
@pytest.mark.parametrize(
    ("scores", "finding"),
    [
        (({"f1": 0.833}, {"f1": 0.798}), "lower F1"),
        (({"perplexity": 30}, {"perplexity": 33}), "higher perplexity"),
    ],
)
def test_other_preprocessing_of_the_same_files_does_not_excuse_a_loss(
    before, after, regressed, scores, finding
):
    old, new = (
        timed(0, quality=Quality(examples=200, **score), params={"dataset": "photos"} | params)
        for score, params in zip(scores, (before | {"data": 1}, after | {"data": 2}), strict=True)
    )
    assert findings(old, new) == ([finding] if regressed else [])


def test_hashes_are_worded_and_those_that_the_first_release_lacks_are_no_difference():
    def notes(before, after):
        old, new = results(timed(0, params=before)), results(timed(0, params=after))
        text = compare.report(compare.changes(old, new, 5), old, new, rematched=False)
        return [line for line in text.splitlines() if line.startswith("- ")]

    hashes = {"code": "c", "data": "d", "items": "i", "calibration_data": "k"}
    assert notes({"code": "released", "data": "d"}, hashes) == []
    for key, words in {
        "code": "the model's code",
        "data": "the same examples, but their preprocessing or labels differ",
        "items": "the examples that were scored",
        "calibration_data": "the calibration examples",
    }.items():
        (note,) = notes(hashes, hashes | {key: "other"})
        assert words in note


def test_a_sound_row_that_is_no_longer_checked_has_regressed():
    assert findings(timed(0), timed(0, params={"random_weights": True})) == [
        "now not checked: the weights are random"
    ]


def test_one_round_gives_no_interval_and_no_certain_change(tmp_path, capsys):
    old, new = (([row("base", latency_ms=latency([[ms]]))], {}) for ms in (10, 15))
    status, text = compared(tmp_path, capsys, old, new)
    assert (status, "+50.0% (" in text) == (0, False)
    assert "+50.0%" in text
    assert "timed for one round" in text
