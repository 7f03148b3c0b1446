"""Masks, infinities, padding and rare classes must neither hide an error nor invent one."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

from photofinish.loading.sampling import class_weights, stratified_order, with_every_class
from photofinish.quality.check import judge
from photofinish.quality.distances import Padding, error_from_sketch, output_error, sketch

RNG = np.random.default_rng(0)
SCORES = RNG.standard_normal((200, 6)).astype(np.float32)
MASK = RNG.random((200, 6)) < 0.3
FILLS = [-100, -1e4, -1e9, np.finfo(np.float32).min, -np.inf, 1e9, np.inf]


def judged(ours, theirs, arithmetic="fp32", **options):
    ours, theirs = (each if isinstance(each, list) else [each] for each in (ours, theirs))
    options = {"scored": len(ours[0]), "labels": None} | options
    return judge(ours, theirs, theirs, arithmetic=arithmetic, **options)


def filled(scores, fill):
    return np.where(MASK, np.float32(fill), scores)


@pytest.mark.parametrize("fill", FILLS)
def test_a_mask_does_not_hide_an_error_or_invent_one(fill):
    reference = filled(SCORES, fill)
    assert judged(reference, reference)[1] is None
    quality, fault = judged(filled(SCORES / 5, fill), reference, "int8")
    assert quality.output_error == pytest.approx(0.8, abs=0.01)
    assert "past the int8 limit" in fault


def test_a_mask_that_is_added_to_the_scores_does_not_hide_an_error():
    reference = SCORES - np.float32(1e4) * MASK
    assert output_error(SCORES / 5 - np.float32(1e4) * MASK, reference) == pytest.approx(0.8, 0.02)
    assert judged(reference.astype(np.float16), reference, "fp16")[1] is None


def test_a_mask_may_overflow_in_16_bits_but_may_not_go_missing():
    reference = filled(SCORES, -1e9)
    assert judged(filled(SCORES, -np.inf), reference, "fp16")[1] is None
    assert "where the baseline has a mask" in judged(SCORES, reference, "int8")[1]
    assert "non-finite" in judged(filled(SCORES, -np.inf), SCORES, "int8")[1]


def test_large_values_that_vary_are_answers_and_not_masks():
    prices = np.column_stack([SCORES[:, 0], 1e5 + 1e3 * SCORES[:, 1]])
    assert output_error(prices + np.array([0, 1e3]), prices) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("stray", [1500, -1500])
def test_one_large_answer_is_no_mask(stray):
    reference = np.append(SCORES[:, 0], stray)
    off = np.append(SCORES[:, 0], stray * 0.96)
    assert output_error(off, reference) == pytest.approx(0.04, abs=0.001)


def test_float64_outputs_are_compared_beyond_what_fp32_holds():
    times = 1e9 + SCORES.astype(np.float64)
    assert output_error(times.astype(np.float32), times) > 0.9


def test_padding_counts_for_nothing_and_real_positions_for_all():
    reference = RNG.standard_normal((50, 10, 3))
    lengths = RNG.integers(2, 6, 50)
    padding = {0: Padding(np.column_stack([lengths * 0, lengths]), (1,))}
    real = (np.arange(10) < lengths[:, None])[..., None]
    assert judged(np.where(real, reference, np.nan), reference, padding=padding)[1] is None
    loud = np.where(real, reference, reference * 1000)
    assert judged(np.where(real, 0, loud), loud, "int8", padding=padding)[1]


def test_a_classifiers_further_outputs_get_figures_of_their_own():
    boxes = RNG.standard_normal((200, 4))
    quality, _ = judged([SCORES, boxes * 0.7], [SCORES, boxes], "int8")
    assert (quality.agreement, quality.cosine) == (1, None)
    assert quality.further_error == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(("counts", "margin"), [((32, 32), 3 / 64), ((190, 10), 0.079)])
def test_an_f1_interval_has_a_width_where_no_prediction_changed(counts, margin):
    labels = np.repeat([0, 1], counts)
    change = judged(np.eye(2)[labels], np.eye(2)[labels], labels=labels.tolist())[0].f1_change
    assert (change.low, change.value, change.high) == pytest.approx((-margin, 0, margin), abs=1e-3)


def test_a_sample_holds_a_rare_class_and_still_describes_the_data():
    labels = np.repeat([0, 1], [19_990, 10])
    sample = with_every_class(stratified_order(labels.tolist()), labels.tolist(), 512)[:512]
    assert np.bincount(labels[sample]).tolist() == [502, 10]
    # The model flags every positive and one negative in a hundred.
    flags = labels.copy()
    flags[[index for index in sample if not labels[index]][:5]] = 1
    weights = class_weights(labels[sample].tolist(), {0: 19_990, 1: 10})
    scores = np.eye(2)[flags[sample]]
    quality, _ = judged(scores, scores, labels=labels[sample].tolist(), weights=weights)
    whole = np.concatenate([np.ones(199), np.zeros(19_791), np.ones(10)])
    assert quality.f1 == pytest.approx(f1_score(labels, whole, average="macro"), abs=1e-3)


def test_a_balanced_sample_is_left_as_it_is():
    labels = [0, 1, 2] * 400
    order = stratified_order(labels)
    assert with_every_class(order, labels, 512) == order


def test_a_sketch_shows_an_error_in_one_of_many_columns():
    reference = RNG.standard_normal((24, 1000))
    reference[:, 1] = -np.inf
    moved = reference + 3 * (np.arange(1000) == 517)
    stored = sketch(reference, 24)
    assert error_from_sketch(reference, stored) < 1e-6
    assert error_from_sketch(moved, stored) == pytest.approx(3 / 1000**0.5, rel=0.4)
