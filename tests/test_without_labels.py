"""The loss that is estimated without labels, and what the reports say about it."""

import dataclasses

import numpy as np
import pytest
from rows import results, row, save
from scipy.special import log_softmax, softmax
from sklearn.metrics import f1_score

from photofinish.cli.commands import main
from photofinish.quality import distances
from photofinish.quality.check import judge
from photofinish.quality.distances import Padding
from photofinish.report.pick import PickOptions, pick
from photofinish.report.records import records
from photofinish.report.sections import sections
from photofinish.request import PlannedVariant
from photofinish.results.schema import Interval, Quality
from photofinish.scenarios.inference import plan
from photofinish.scenarios.inference.specs import Prepared

RNG = np.random.default_rng(0)
LOGITS = 8 * RNG.standard_normal((600, 5))
DAMAGED = LOGITS + 3 * RNG.standard_normal(LOGITS.shape)


def judged(ours, theirs, **options):
    options = {"scored": len(ours), "labels": None} | options
    return judge([ours], [theirs], [ours], arithmetic="int8", **options)[0]


def estimate(ours, theirs, **options):
    return judged(ours, theirs, **options).estimated_loss


def two_classes(margins):
    return np.column_stack([margins, np.zeros(len(margins))])


def test_the_estimate_is_what_labels_show_if_the_baseline_is_calibrated():
    rng = np.random.default_rng(1)
    logits = 8 * rng.standard_normal((20_000, 5))
    damaged = logits + 3 * rng.standard_normal(logits.shape)
    # The largest of the logits plus Gumbel noise is a draw from their softmax.
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    old, new = (f1_score(labels, each.argmax(1), average="macro") for each in (logits, damaged))
    found = estimate(damaged, logits)
    assert found.value == pytest.approx(old - new, rel=0.1)
    assert found.low < old - new < found.high


def test_a_flip_between_tied_classes_costs_nothing_and_a_confident_one_costs_in_full():
    margins = np.tile([20.0, -20.0], 500)
    flipped = margins * np.where(np.arange(1000) < 20, -1, 1)
    tied = margins * np.where(np.arange(1000) < 20, 1e-4, 1)
    confident, near = (estimate(two_classes(flipped), two_classes(e)) for e in (margins, tied))
    assert (confident.value, confident.high) == pytest.approx((0.02, 0.02))
    assert near.value < 0.001
    # Twenty tosses of a coin give 14 heads or more in 6% of cases, and 15 or more in 2%.
    assert 0.008 <= round(near.high, 3) <= 0.01
    assert estimate(LOGITS, LOGITS) == Interval(value=0, low=0, high=0)


@pytest.mark.parametrize("form", [softmax, log_softmax])
def test_probabilities_and_their_logarithms_give_the_estimate_of_the_logits(form):
    found = estimate(form(DAMAGED, axis=1), form(LOGITS, axis=1))
    assert found == estimate(DAMAGED, LOGITS)


def test_scores_on_a_small_scale_do_not_make_every_flip_a_tie():
    found = estimate(DAMAGED / 1000, LOGITS / 1000)
    assert found.value == pytest.approx(estimate(DAMAGED, LOGITS).value, rel=0.25)


def test_a_class_that_the_baseline_rules_out_costs_in_full():
    old, new = (each.argmax(1) for each in (LOGITS, DAMAGED))
    loss = 1 - f1_score(old, new, average="macro")
    one_hot = np.eye(5)
    for reference in (one_hot[old], np.where(one_hot[old], 5, -np.inf)):
        assert estimate(one_hot[new], reference).value == pytest.approx(loss, abs=1e-4)


def test_a_lost_rare_class_shows_although_agreement_is_high():
    margins = np.repeat([20.0, -20.0], [995, 5])
    quality = judged(two_classes(np.abs(margins)), two_classes(margins))
    assert quality.agreement == 0.995
    assert quality.estimated_loss.value == pytest.approx(0.5, abs=0.002)


def test_examples_count_by_their_weights_and_probes_not_at_all(monkeypatch):
    monkeypatch.setattr(distances, "VALUES_AT_ONCE", 64)
    margins, weights = np.tile([20.0, -20.0], 50), np.repeat([9, 1], [2, 58])
    flipped = margins * np.repeat([-1, 1, -1], [2, 58, 40])
    found = estimate(two_classes(flipped), two_classes(margins), scored=60, weights=weights)
    expected = f1_score(margins[:60] > 0, flipped[:60] > 0, average="macro", sample_weight=weights)
    assert found.value == pytest.approx(1 - expected, abs=1e-4)


def test_a_nan_in_padding_does_not_break_the_estimate():
    padding = {0: Padding(np.tile([0, 4], (len(LOGITS), 1)), (1,))}
    ours = np.where(np.arange(5) < 4, LOGITS, np.nan)
    assert np.isfinite(estimate(ours, LOGITS, padding=padding).high)


@pytest.mark.parametrize(
    "options",
    [
        {"labels": LOGITS.argmax(1).tolist()},
        {"classifies": None},
        {"classifies": False},
        {"noise": 1},
    ],
)
def test_only_a_known_classifier_without_labels_gets_an_estimate(options):
    assert estimate(DAMAGED, LOGITS, **options) is None


def test_a_single_score_gets_no_estimate():
    assert estimate(DAMAGED[:, 0], LOGITS[:, 0]) is None


@pytest.mark.parametrize(
    ("params", "estimated"),
    [
        ({"dataset": "photos"}, True),
        ({"dataset": "generated reviews"}, False),
        ({"dataset": "photos", "random_weights": True}, False),
    ],
)
def test_a_run_estimates_only_with_real_data_and_trained_weights(params, estimated):
    prepared = Prepared(
        name="net", planned_variants=[], inputs=None, scored=600, classifies=True, params=params
    )
    planned = PlannedVariant(variant="int8", precision="int8", device="cpu")
    quality, _ = plan._judge(prepared, planned, [DAMAGED], [LOGITS], [LOGITS])
    assert (quality.estimated_loss is not None) == estimated


def unlabelled(name, speedup=1, agreement=1, loss=0, high=0, **fields):
    estimated = Interval(value=loss, low=-high, high=high)
    quality = Quality(examples=5000, agreement=agreement, estimated_loss=estimated)
    return row(name, speedup, quality=quality, **fields)


def picked(*rows):
    return pick(sections(results(*rows))[0], PickOptions())


def test_agreement_decides_and_the_estimate_only_raises_doubts():
    base = unlabelled("base")
    risky = unlabelled("risky", 2, agreement=0.995, loss=0.4, high=0.5)
    promising = unlabelled("promising", 4, agreement=0.97, loss=0.002, high=0.008)
    damaged = unlabelled("damaged", 8, agreement=0.9, loss=0.05, high=0.06)
    chosen = picked(base, risky, promising, damaged)
    assert (chosen.backend, chosen.state) == ("risky", "sound")
    assert "loses an estimated 0.400 of F1 (up to 0.500)" in str(chosen)
    assert "labels may show a loss of 0.500" in str(chosen)
    assert "With labels, promising might win" in str(chosen)
    safe = unlabelled("safe", 5, agreement=0.998, loss=0.001, high=0.002)
    assert picked(base, safe, promising).doubts == [
        "There are no labels, so agreement with the baseline stands in for F1."
    ]


def test_the_csv_has_the_estimate_and_its_interval():
    found = records(sections(results(row("base"), unlabelled("a", loss=0.002, high=0.008))))
    columns = ("estimated_loss", "estimated_loss_low", "estimated_loss_high")
    assert [[each[name] for name in columns] for each in found] == [
        [None, None, None],
        [0.002, -0.008, 0.008],
    ]


def test_compare_says_that_other_weights_cannot_be_judged_without_labels(tmp_path, capsys):
    old, new = (save(tmp_path / w, unlabelled("base", params={"weights": w})) for w in "ab")
    for paths, said in (([old, new], True), ([old, old], False)):
        assert main(["compare", *paths]) == 0
        assert ("has no labels" in capsys.readouterr().out) == said


def test_a_row_that_the_time_budget_left_out_is_neither_broken_nor_a_regression(tmp_path, capsys):
    untimed = dict.fromkeys(("latency_ms", "speedup", "throughput", "memory_mb", "quality"))
    hung = dataclasses.replace(row("hung", status="timeout"), **untimed)
    late = dataclasses.replace(row("late", status="timeout", left_out=True), **untimed)
    assert picked(row("base"), hung, late).doubts[-2:] == [
        "Some rows have no time, and might be faster: hung (timeout).",
        "The time budget left out 1 row(s) of late, which might be faster; raise --time-budget.",
    ]
    whole = save(tmp_path / "whole.json", row("base"), row("late"))
    hurried = save(tmp_path / "hurried.json", row("base"), late)
    for paths in ([whole, hurried], [hurried, whole]):
        assert main(["compare", *paths]) == 0
        text = capsys.readouterr().out
        assert "1 row(s) did not fit in a time budget" in text
        assert "left out by the time budget" in text
