"""A metric is one plug-in: it decides soundness, and every report shows it without the plug-in."""

import csv
import dataclasses
import io
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from rows import results, row, save
from sklearn.metrics import f1_score, log_loss, roc_auc_score, top_k_accuracy_score

from photofinish import InputError, Metric, registry
from photofinish.cli.commands import main
from photofinish.quality.check import judge
from photofinish.report import compare
from photofinish.report.markdown import report
from photofinish.report.pick import PickOptions, pick
from photofinish.report.sections import sections
from photofinish.report.views import PICKED
from photofinish.results import ranking
from photofinish.results.schema import Interval, Limits, Quality, Score
from photofinish.scenarios.generation.quality import judge as judge_generation


def top2_accuracy(outputs, labels):
    best_two = np.argsort(outputs[0], axis=1)[:, -2:]
    return np.mean((best_two == labels[:, None]).any(axis=1))


def error_rate(outputs, labels):
    return np.mean(outputs[0].argmax(axis=1) != labels)


TOP2 = Metric(name="top2", title="top-2 accuracy", function=top2_accuracy, limit=0.02)
ERRORS = Metric(name="errors", title="error rate", function=error_rate, higher_is_better=False)
LABELS = np.arange(100) % 4
# The baseline ranks the label first for 80 examples, and second for the last 20.
FIRST = np.where(np.arange(100) < 80, LABELS, (LABELS + 1) % 4)
SECOND = np.where(np.arange(100) < 80, (LABELS + 1) % 4, LABELS)


def scores(first=FIRST, second=SECOND):
    return np.eye(4)[first] + 0.5 * np.eye(4)[second]


def changed(classes, examples):
    """Gives a wrong class to some examples."""
    classes = classes.copy()
    classes[examples] = (LABELS[examples] + 2) % 4
    return classes


# The first variant keeps the baseline's F1 and loses 0.1 of top-2 accuracy. The second keeps its
# top-2 accuracy and gets 10 more predictions wrong.
SWAPPED = np.arange(100) < 10
WORSE_TOP2 = scores(second=changed(SECOND, slice(90, 100)))
WORSE_TOP1 = scores(np.where(SWAPPED, SECOND, FIRST), np.where(SWAPPED, FIRST, SECOND))


def judged(outputs, metric, reference=None, labels=LABELS, **options):
    reference = [scores() if reference is None else reference]
    count = len(labels)
    options |= {"scored": count, "labels": labels.tolist(), "arithmetic": "int8", "metric": metric}
    return judge([outputs], reference, reference, **options)


def measured(name, speedup, outputs, metric=TOP2):
    return row(name, speedup, quality=judged(outputs, metric)[0], params={"items": "same"})


@pytest.fixture(scope="module")
def rows():
    return [
        measured("base", 1, scores()),
        measured("worse-top1", 2, WORSE_TOP1),
        measured("worse-top2", 4, WORSE_TOP2),
    ]


def test_only_f1_is_computed_unless_another_metric_is_named():
    quality, _ = judged(WORSE_TOP1, None)
    assert (quality.metric, list(quality.metrics)) == ("f1", ["f1"])
    expected = f1_score(LABELS, WORSE_TOP1.argmax(axis=1), average="macro")
    assert quality.f1 == quality.metrics["f1"].value == pytest.approx(expected)
    assert quality.f1_change == quality.metrics["f1"].change
    f1 = registry.find_metric("F1")
    assert f1.function([WORSE_TOP1], LABELS) == pytest.approx(expected)
    assert judged(WORSE_TOP1, f1)[0] == quality


def test_a_metric_gets_its_value_and_a_paired_interval(rows):
    baseline, _, worse = (each.quality.metrics["top2"] for each in rows)
    assert worse.value == top_k_accuracy_score(LABELS, WORSE_TOP2, k=2) == 0.9
    # Ten of 100 examples changed, so the change is binomial, with a standard error of 0.03.
    assert (worse.change.value, worse.change.low, worse.change.high) == pytest.approx(
        (-0.1, -0.16, -0.04), abs=0.011
    )
    assert baseline.change == Interval(value=0, low=-0.03, high=0.03)


@pytest.mark.parametrize(
    ("metric", "outputs", "typed", "reason"),
    [
        (TOP2, WORSE_TOP1, {}, None),
        (TOP2, WORSE_TOP2, {}, "loses 0.1000 of top-2 accuracy, and the limit is 0.02"),
        (TOP2, WORSE_TOP2, {"max_metric_drop": 0.1}, None),
        (TOP2, WORSE_TOP2, {"max_f1_drop": 0.5}, "of top-2 accuracy"),
        (TOP2, WORSE_TOP1, {"max_f1_drop": 0.05}, "of F1, and the limit is 0.05"),
        (ERRORS, WORSE_TOP1, {}, "raises error rate by 0.1000, and the limit is 0.01"),
        (ERRORS, scores(LABELS), {}, None),
        (None, WORSE_TOP1, {"max_metric_drop": 0.2}, None),
        (None, WORSE_TOP1, {"max_metric_drop": 0.2, "max_f1_drop": 0.05}, "the limit is 0.05"),
    ],
)
def test_the_named_metric_decides_and_typed_limits_apply_too(metric, outputs, typed, reason):
    found, limits = measured("fast", 2, outputs, metric), Limits().with_options(typed)
    assert ranking.state_of(found, limits) == ("not sound" if reason else "sound")
    assert (reason or "") in (ranking.why_unsound(found, limits) or "")


def test_every_report_shows_a_metric_that_is_not_installed(rows, tmp_path, capsys):
    def output(*arguments):
        assert main([arguments[0], path, *arguments[1:]]) == 0
        return capsys.readouterr().out

    path = save(tmp_path / "run.json", *rows)
    text = output("report")
    table = text.partition("**Top-2 accuracy, which decides**")[2].partition("**F1**")[0]
    assert "**1.0000**" in table
    assert "0.9000 †" in table
    assert "**F1**" in text
    text = output("pick")
    assert "net: worse-top1 on cpu" in text
    assert "top-2 accuracy 1.0000 (+0.0000)" in text
    assert "loses 0.1000 of top-2 accuracy" in text
    assert (
        "100 examples are too few to vouch for the top-2 accuracy limit of 0.02: "
        "they can hide a loss of 0.0300; it takes about 150."
    ) in text
    text = output("report", "--format=html")
    assert "Latency against top-2 accuracy" in text
    assert "<button>top-2 accuracy</button>" in text
    *_, last = csv.DictReader(io.StringIO(output("report", "--format=csv")))
    assert (last["metric"], last["metric_value"], last["state"]) == ("top2", "0.9", "not sound")
    assert float(last["metric_change_low"]) < float(last["metric_change"]) < 0


def test_a_metric_that_should_be_low_is_best_at_its_lowest():
    better = measured("better", 0.5, scores(LABELS), ERRORS)
    found = sections(
        results(
            measured("base", 1, scores(), ERRORS), measured("same", 2, scores(), ERRORS), better
        )
    )
    table = report(found).partition("**Error rate, which decides**")[2].partition("**F1**")[0]
    assert "**0.0000**" in table
    assert "**0.2000**" not in table
    assert "error rate limit of 0.01: it may rise by 0.0300" in str(pick(found[0], PickOptions()))


@pytest.mark.parametrize(
    ("metric", "outputs", "regressions", "cell"),
    [
        (TOP2, WORSE_TOP2, ["lower top-2 accuracy"], "1.0000 → 0.9000"),
        (ERRORS, WORSE_TOP1, ["lower F1", "higher error rate"], "0.2000 → 0.3000"),
        (ERRORS, scores(LABELS), [], "0.2000 → 0.0000"),
    ],
)
def test_compare_finds_a_worse_metric(metric, outputs, regressions, cell):
    def run(each):
        quality, _ = judged(each, metric, reference=each)
        return results(row("base", quality=quality, params={"items": "same"}))

    old, new = run(scores()), run(outputs)
    (change,) = found = compare.changes(old, new, 5)
    assert change.regressions == regressions
    text = compare.report(found, old, new, rematched=False)
    assert f"| {metric.title} " in text
    assert cell in text


def test_a_metric_without_weights_describes_the_data_behind_a_weighted_sample():
    generator = np.random.default_rng(0)
    labels = np.arange(200) % 2
    weights = np.where(labels, 1.0, 24.3)
    reference = generator.dirichlet([4, 1], 200)
    outputs = 0.8 * reference + 0.1

    def function(outputs, labels):
        return -np.log(outputs[0][np.arange(len(labels)), labels]).mean()

    metric = Metric(name="loss", title="log loss", function=function, higher_is_better=False)
    found = judged(outputs, metric, reference, labels, weights=weights.tolist())[0].deciding
    value, baseline = (log_loss(labels, e, sample_weight=weights) for e in (outputs, reference))
    assert log_loss(labels, outputs) > 2 * value
    assert found.value == pytest.approx(value, rel=0.01)
    assert found.change.value == pytest.approx(value - baseline, rel=0.02)
    assert found.change.low < value - baseline < found.change.high


def test_resamples_on_which_a_metric_is_undefined_are_left_out():
    def auc(outputs, labels):
        positive, negative = (outputs[0][labels == each, 1] for each in (1, 0))
        return np.sum(positive[:, None] > negative) / (len(positive) * len(negative))

    labels = np.array([1] + [0] * 19)
    reference, outputs = np.random.default_rng(0).normal(size=(2, 20, 2))
    metric = Metric(name="auc", title="AUC", function=auc)
    found = judged(outputs, metric, reference, labels)[0].deciding
    assert found.value == pytest.approx(roc_auc_score(labels, outputs[:, 1]))
    assert -1 <= found.change.low < found.change.value < found.change.high <= 1


@pytest.mark.parametrize("function", [lambda *_: 1 / 0, lambda *_: np.nan, lambda *_: None])
def test_a_broken_metric_is_refused_by_name(function):
    with pytest.raises(InputError, match="the metric broken fails on the baseline's outputs"):
        judged(scores(), Metric(name="broken", title="broken", function=function))


def test_a_row_that_the_metric_cannot_score_is_wrong():
    def function(outputs, _):
        return np.nan if outputs[0].min() < 0 else 1.0

    _, fault = judged(scores() - 0.01, Metric(name="picky", title="picky", function=function))
    assert "the metric picky fails on its outputs" in fault


def test_an_unknown_metric_is_refused_with_the_known_names():
    with pytest.raises(InputError, match=r"there is no metric 'f2'.* Choose from: f1"):
        registry.find_metric("f2")


def test_an_entry_point_adds_a_metric_that_needs_no_torch(tmp_path):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[photofinish.metrics]\ncount = counting\n")
    (tmp_path / "counting.py").write_text(
        "from photofinish import Metric, register_metric\n"
        "register_metric(Metric(name='count', title='count', function=lambda _, y: len(y)))\n"
    )
    script = """
        import pickle, sys
        import cloudpickle
        from photofinish import registry
        found = [registry.find_metric(name) for name in ("count", "f1")]
        count, f1 = pickle.loads(cloudpickle.dumps(found))
        print(count.function([], [1, 2, 3]), f1 == found[1], "torch" in sys.modules)
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "3 True False\n", done.stderr


def test_generation_stores_perplexity_as_the_metric_that_decides():
    def answers(perplexity):
        logits = np.arange(20.0).reshape(1, 4, 5)
        return [np.zeros((1, 4)), logits, np.zeros(320), np.full(320, np.log(perplexity))]

    quality, _ = judge_generation(answers(21), answers(20), answers(20), arithmetic="fp32")
    score = quality.metrics[quality.metric]
    assert (quality.metric, score.relative, score.higher_is_better) == ("perplexity", True, False)
    assert (score.value, score.change.value) == pytest.approx((21, 0.05))
    found = row("fast", quality=quality)
    assert ranking.why_unsound(found, Limits()) == "raises perplexity by 5.0%, and the limit is 2%"
    assert ranking.why_unsound(found, Limits().with_options({"max_metric_drop": 0.06})) is None


def test_a_metrics_title_cannot_break_a_table():
    change = Interval(value=0, low=-0.001, high=0.001)
    score = Score(value=0.5, change=change, title="a|b <i>")
    found = sections(results(row("base", quality=Quality(examples=9).decided_by("odd", score))))
    assert "a|b" not in report(found).lower()
    assert "<i>" not in report(found)


def test_an_unknown_scenario_gets_a_section_of_its_own():
    other = dataclasses.replace(row("base"), id="other", baseline_id="other", scenario="toy")
    found = sections(results(row("base"), other))
    assert [each.name for each in found] == ["net", "net (toy)"]
    assert "## net (toy) on A CPU" in report(found)
    assert {"inference", "generation", "training"} <= set(PICKED)
    assert not {"estimate", "copyout"} & set(PICKED)
