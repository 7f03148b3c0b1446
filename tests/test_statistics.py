"""Test the clock, the order of turns, intervals, finals and scores."""

import contextlib
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from photofinish.measure import clock, finals, rounds
from photofinish.measure.options import THOROUGH
from photofinish.quality.check import judge
from photofinish.quality.metrics.f1 import macro_f1
from photofinish.results import stats
from photofinish.scenarios.generation.quality import judge as judge_generation


class Queued:
    """A workload that queues its work at once and does it when waited for, as a GPU does."""

    pending_s = 0.0

    def step(self):
        self.pending_s += 0.005

    def wait(self):
        time.sleep(self.pending_s)
        self.pending_s = 0.0


def test_the_clock_stops_when_the_work_is_done():
    """A clock that stops before queued work ends would time only its launch."""
    assert min(clock.time_calls(Queued(), 3)) >= 5


def test_turns_are_balanced_and_drop_the_calls_after_a_switch():
    log = []

    class Recorder(str):
        awake = contextlib.nullcontext

        def ask(self, method, dropped, calls):
            log.append((self, dropped))
            return [1.0] * calls

    runners = [rounds.Runner(Recorder("A"), 10.0), rounds.Runner(Recorder("B"), 100.0)]
    first, second = rounds.take_turns(runners, min_rounds=5)
    assert "".join(name for name, _ in log) == "ABBA" * 3
    assert min(dropped for _, dropped in log) >= 1
    assert (np.shape(first), np.shape(second)) == ((6, 10), (6, 1))


def test_a_disturbed_turn_does_not_move_a_pairs_ratio():
    slower = [[3.0], [3.0], [30.0], [3.0]]
    assert stats.typical_ratio(slower, [[2.0]] * 4) == stats.typical_ratio([[3.0]], [[2.0]]) == 1.5


def test_percentiles_wait_for_enough_samples():
    few, some, many = (stats.latency([list(range(1, count + 1))]) for count in (99, 101, 501))
    assert (few.median, few.p95, few.p99) == (50, None, None)
    assert (some.p95, some.p99) == (96, None)
    assert many.p99 == 496


def test_the_interval_is_students_on_the_logarithms():
    # log2 of the ratios: 0, 1, 2, with a standard error of 1/sqrt(3); t(2 d.f.) is 4.303.
    interval = stats.ratio_interval([1, 2, 4])
    half = 2 ** (4.303 / 3**0.5)
    assert (interval.low, interval.value, interval.high) == pytest.approx(
        (2 / half, 2, 2 * half), rel=1e-3
    )


def test_the_interval_covers_the_truth_despite_drift():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(400):
        drift = rng.lognormal(0, 0.5, (6, 1))
        baseline, variant = (
            ms * drift * rng.lognormal(0, 0.05, (6, 1)) * np.ones(9) for ms in (3, 1)
        )
        speedup = stats.paired_speedup(baseline, variant)
        covered += speedup.low <= 3 <= speedup.high
        assert speedup.high / speedup.low < 1.5
    assert 0.92 <= covered / 400 <= 0.98


def test_a_rows_interval_covers_the_truth_though_each_process_has_its_own_pace():
    rng, over_rounds, over_processes = np.random.default_rng(0), 0, 0
    for _ in range(400):
        baseline, variant = (
            ms * rng.lognormal(0, 0.007) * rng.lognormal(0, 0.01, (20, 1)) for ms in (3, 1)
        )
        narrow = stats.paired_speedup(baseline, variant)
        wide = stats.across_processes(narrow)
        over_rounds += narrow.low <= 3 <= narrow.high
        over_processes += wide.low <= 3 <= wide.high
        assert wide.value == narrow.value
        assert wide.high / wide.low < 1.06
    assert over_rounds / 400 < 0.6
    assert over_processes / 400 >= 0.95


@pytest.mark.parametrize(
    ("ratios", "winner"),
    [
        ([1.05, 1.06, 1.04], "a"),
        ([0.95, 0.94, 0.96], "b"),
        ([1.015, 1.0151, 1.0149], None),
        ([1.3, 0.9, 1.2], None),
    ],
    ids=["first", "second", "under 2%", "inside the interval"],
)
def test_a_final_has_a_winner_only_beyond_doubt(ratios, winner):
    assert stats.decide_final("a", "b", ratios, stats.ratio_interval(ratios)).winner == winner


@pytest.mark.parametrize(
    ("slowdown", "spread", "min_rate", "max_rate"),
    [(1, 0.02, 0, 0.05), (1, 0.2, 0, 0.06), (1.05, 0.02, 0.9, 1)],
)
def test_two_stages_keep_their_error_rates_though_a_process_is_odd(
    slowdown, spread, min_rate, max_rate
):
    rng, winners = np.random.default_rng(0), []
    for _ in range(400):
        odd = rng.choice([0.87, 1, 1.15], 10, p=[0.04, 0.92, 0.04])
        ratios = list(slowdown * odd * rng.lognormal(0, spread, 10))
        winners.append(finals.in_two_stages("a", "b", ratios.__getitem__, 5).winner)
    assert min_rate <= np.mean(list(map(bool, winners))) <= max_rate


def simulated_finals(slowdown, spread, count=300):
    """Hold sequential finals on pairs of which one in twelve has a steadily slow process."""
    rng = np.random.default_rng(0)

    def ratio(_):
        return (
            slowdown * rng.choice([0.87, 1, 1.15], p=[0.04, 0.92, 0.04]) * rng.lognormal(0, spread)
        )

    return [finals.until_settled("a", "b", ratio) for _ in range(count)]


@pytest.mark.parametrize("spread", [0.005, 0.02, 0.2])
def test_a_sequential_final_seldom_tells_like_variants_apart(spread):
    held = simulated_finals(1, spread)
    assert np.mean([final.winner is not None for final in held]) <= 0.06
    assert np.mean([final.low <= 1 <= final.high for final in held]) >= 0.94


@pytest.mark.parametrize("spread", [0.005, 0.02])
def test_a_sequential_final_finds_a_planted_five_percent(spread):
    assert np.mean([final.winner == "a" for final in simulated_finals(1.05, spread)]) >= 0.9


@pytest.mark.parametrize(
    ("ratios", "winner"),
    [([1.3, 1.32, 1.31], "a"), ([1, 1.002, 0.999], None), ([0.8, 1.2, 0.9, 1.15, 1], None)],
    ids=["won", "tied", "futile"],
)
def test_a_sequential_final_stops_as_soon_as_it_is_settled(ratios, winner):
    final = finals.until_settled("a", "b", (ratios * 5).__getitem__)
    assert (final.pair_ratios, final.winner) == (ratios, winner)


@pytest.mark.parametrize(
    ("ratios", "pairs"),
    [([1.5, 1.51, 1.49, 1.5, 1.5], 5), ([1.2, 1.8, 1.5, 1.3, 1.7], 10)],
    ids=["within 1%", "within 20%"],
)
def test_close_leaders_meet_in_a_final_with_twice_the_pairs_if_those_disagree(
    measure, monkeypatch, ratios, pairs
):
    """Real workers take turns, as often as by default, but each pair's ratio is given."""
    upcoming = iter(ratios * 2)
    monkeypatch.setattr(stats, "typical_ratio", lambda *_: next(upcoming))
    monkeypatch.setattr(finals, "PAIR_BUDGET_MS", 0)
    monkeypatch.setattr("photofinish.results.ranking.CLOSE", 1e6)
    results = measure(":linear", "faulty-none", final_pairs=THOROUGH.final_pairs)
    (final,) = results.finals
    assert {final.first, final.second} == {row.id for row in results.rows}
    assert (final.pair_ratios, final.winner) == ((ratios * 2)[:pairs], final.first)


def test_a_finals_ratio_is_the_first_rows_speed_over_the_seconds(measure, monkeypatch):
    monkeypatch.setattr("photofinish.results.ranking.CLOSE", 1e9)
    results = measure(":linear", "faulty-slow", examples=4, final_pairs=2)
    (final,) = results.finals
    assert final.first == results.rows[0].id
    assert min(final.pair_ratios) > 1


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), min_size=1))
def test_the_bootstraps_f1_is_scikit_learns(pairs):
    labels, predictions = np.array(pairs).T
    expected = f1_score(
        labels, predictions, labels=np.unique(labels), average="macro", zero_division=0
    )
    assert macro_f1(labels, predictions) == pytest.approx(expected)


def test_quality_counts_only_the_classes_in_the_labels():
    reference = np.eye(3)[[0, 0, 1, 1] * 25]
    outputs = np.eye(3)[[0, 2, 1, 1] * 25]
    labels = [0, 0, 1, 1] * 25
    quality, fault = judge(
        [outputs], [reference], [reference], scored=100, labels=labels, arithmetic="int8"
    )
    # Class 0 has precision 1 and recall 1/2, so F1 2/3; class 1 is perfect.
    assert (quality.accuracy, quality.agreement, quality.f1) == pytest.approx((0.75, 0.75, 5 / 6))
    change = quality.f1_change
    assert change.low < change.value == pytest.approx(-1 / 6)
    assert change.value < change.high < 0
    assert "output error" in fault


def test_a_constant_is_wrong_even_where_outputs_barely_vary():
    reference = 100 + np.random.default_rng(0).normal(0, 0.01, (50, 4))
    constant = np.full_like(reference, 100)
    assert judge([constant], [reference], [reference], scored=50, labels=None, arithmetic="int8")[1]


def test_one_wrong_example_among_many_is_found():
    reference = np.random.default_rng(0).normal(size=(5000, 4))
    outputs = reference.copy()
    outputs[7] += 2
    fault = judge([outputs], [reference], [reference], scored=5000, labels=None, arithmetic="fp16")[
        1
    ]
    assert "on one example" in fault


def test_identical_ratios_have_an_interval_and_a_single_one_decides_no_final():
    slow, fast = [[3.0]] * 4, [[2.0]] * 4
    speedups = [stats.paired_speedup(slow, fast), stats.unpaired_speedup(slow, fast)]
    intervals = [stats.ratio_interval([1.5] * 10), stats.trimmed_interval([1.5] * 10)]
    for each in (*speedups, *intervals):
        assert each.low < each.value == 1.5 < each.high
    for each in speedups:
        assert stats.across_processes(each).high == pytest.approx(1.5 * 1.02, rel=1e-3)
    assert finals.in_two_stages("a", "b", lambda _: 1.5, 1).winner is None


@pytest.mark.parametrize(("ratios", "share"), [([0.7, 0.7], 0.3), ([1.1, 1.11, 1.1, 1.11], 0)])
def test_a_share_that_is_held_at_zero_keeps_its_margin(ratios, share):
    found = stats.share_saved(ratios)
    assert 0 <= found.low <= found.value == share < found.high


@pytest.mark.parametrize("count", [2, 15, 300])
def test_identical_losses_leave_perplexity_the_margin_of_the_rule_of_three(count):
    logits = np.random.default_rng(0).normal(size=(1, 4, 5))
    answers = [np.zeros((1, 4)), logits, np.zeros(count), np.full(count, 2.0)]
    rise = judge_generation(answers, answers, answers, arithmetic="fp32")[0].perplexity_ratio
    assert rise.low < rise.value == 1
    assert rise.high == pytest.approx(1 + min(3 / count, 1))
