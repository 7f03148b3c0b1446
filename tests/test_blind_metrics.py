"""Test that a metric vouches for a row only where it could see a loss."""

import numpy as np
import pytest
from rows import row

from photofinish.measure.outputs import write_outputs
from photofinish.quality.bootstrap import beats_chance, mean_of
from photofinish.quality.check import judge
from photofinish.quality.own_metric import as_metric, load_own_metric, pickled
from photofinish.quality.scoring import Answers, is_informative
from photofinish.request import Request
from photofinish.results.ranking import state_of
from photofinish.results.schema import Limits
from photofinish.tasks import regression
from photofinish.tasks._scoring import TaskScorer

pytestmark = pytest.mark.quick
COUNT = 200
VALUES, NOISE = np.random.default_rng(0).normal(size=(2, COUNT, 1))


def state(outputs, reference, **options):
    options = {"scored": COUNT, "arithmetic": "int8", "labels": None} | options
    quality, fault = judge(outputs, reference, reference, **options)
    assert fault is None
    return state_of(row("int8", 2, quality=quality), Limits())


def as_regression(truths):
    scorer = TaskScorer(
        task=regression.TASK,
        pipeline=regression.Values(),
        items=[None] * COUNT,
        truths=truths,
        windows=[1] * COUNT,
    )
    return {"add_metrics": scorer.add_metrics, "outputs_read": 1, "classifies": False}


@pytest.mark.parametrize(
    "function", [lambda *_: 1.0, lambda outputs, labels: np.mean(outputs[0].argmax(1) != labels)]
)
def test_a_constant_or_an_error_rate_does_not_vouch_for_a_classifier(function):
    right, worse = (np.hstack([-each, each]) for each in (VALUES, VALUES + 0.3 * NOISE))
    options = {"labels": right.argmax(1).tolist(), "metric": as_metric(function)}
    assert state([worse], [right], **options) == "not sound"
    assert state([right], [right], **options) == "sound"


def test_an_output_that_the_task_does_not_read_must_stay_near():
    vectors = np.random.default_rng(1).normal(size=(COUNT, 8))
    reference, options = [VALUES, vectors], as_regression(VALUES + 0.1 * NOISE)
    assert state(reference, reference, **options) == "sound"
    assert state([VALUES, vectors + 0.3 * NOISE], reference, **options) == "not sound"


def test_logits_that_shrink_towards_their_labels_are_no_gain():
    options = as_regression((VALUES > 0).astype(float))
    assert state([3 * VALUES + NOISE], [4 * VALUES], **options) == "not sound"


def test_a_few_queries_cannot_show_that_a_baseline_beats_guessing():
    def tally(units):
        return lambda order: mean_of([(order == np.arange(len(order))).mean()] * units)

    assert [beats_chance(as_metric(len), tally(n), 500) for n in (1, 20)] == [False, True]


@pytest.mark.parametrize(("sign", "informative"), [(1, True), (-1, False)])
def test_a_metric_of_each_token_is_held_against_shuffled_tokens(tmp_path, sign, informative):
    labels = np.split(VALUES[:, 0] > 0, np.cumsum(np.arange(1, 18)))
    outputs = write_outputs([[labels]], tmp_path)

    def matches(outputs, labels):
        return sign * np.mean([(a == b).mean() for a, b in zip(outputs[0], labels, strict=True)])

    theirs = Answers(outputs, len(labels), None)
    assert is_informative(as_metric(matches), theirs, labels, np.ones(len(labels))) == informative


def test_an_edited_function_is_another_metric(tmp_path):
    def code_of(function):
        (file := tmp_path / "metric").write_bytes(pickled(as_metric(function)))
        return load_own_metric(Request(models=(), live_metric=str(file)))[1]

    assert code_of(lambda *_: 1) == code_of(lambda *_: 1) != code_of(lambda *_: 2)
