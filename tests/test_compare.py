import dataclasses

import numpy as np
import pytest
from rows import results, row, save

from photofinish import compare
from photofinish.cli import main
from photofinish.measure.stats import latency
from photofinish.results import Machine, Memory, Quality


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
