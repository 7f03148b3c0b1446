"""Chooses the metrics that score a model's rows, and stores what they need beside the model."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from photofinish import registry
from photofinish.errors import InputError
from photofinish.interfaces import Metric
from photofinish.quality.own_metric import is_own_metric, load_own_metric, pickled
from photofinish.request import Request
from photofinish.scenarios.inference.specs import SCORER_FILE
from photofinish.scenarios.inference.stores import Stores
from photofinish.scenarios.inference.task_data import FoundTask
from photofinish.tasks._scoring import TaskScorer
from photofinish.tasks._table import check_metric_name


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """A classifier's `pickled_metric`, or the names of the `metrics` in another model's scorer."""

    params: dict[str, Any]
    pickled_metric: bytes | None = None
    metrics: tuple[str, ...] = ()


def choose_metrics(
    name: str,
    request: Request,
    found: FoundTask,
    items: Any,
    stores: Stores,
    classifies: bool,
    folder: Path,
) -> Scoring:
    """Finds the metric that decides. A model that `classifies` has class indices for labels."""
    task = found.task if found.in_its_form else None
    own = {metric.name: metric for metric in task.metrics} if task else {}
    if request.metric and not (classifies or found.truths):
        raise InputError(
            f"--metric needs trained weights and labels, and {name} lacks them; give --data"
        )
    metric, code, deciding = None, None, (request.metric or "").lower()
    if is_own_metric(request):
        metric, code = load_own_metric(request)
    elif request.metric and deciding not in own:
        metric = _registered(request.metric, name, classifies, list(own))
    params = {"metric": metric.name if metric else deciding, "metric_code": code}
    if classifies or not (task or metric):
        return Scoring(params=params, pickled_metric=pickled(metric) if metric else None)
    assert found.truths
    scorer = TaskScorer(
        task=None,
        pipeline=found.pipeline,
        items=[None] * len(stores.kept),
        truths=stores.of_kept(found.truths),
        windows=stores.windows,
        deciding=deciding,
        pickled_metric=pickled(metric) if metric else None,
    )
    if task:
        # A pipeline that does not encode items does not read them either, and they may be large.
        reads_items = hasattr(found.pipeline, "encode")
        kept = stores.of_kept(items) if reads_items else scorer.items
        scorer = dataclasses.replace(scorer, task=task, items=kept)
    (folder / SCORER_FILE).write_bytes(cloudpickle.dumps(scorer))
    return Scoring(params=params, metrics=(*own, *([metric.name] if metric else [])))


def _registered(asked: str, model: str, classifies: bool, own: list[str]) -> Metric:
    check_metric_name(asked)
    known = {name.lower(): metric for name, metric in registry.metrics().items()}
    fitting = [name for name, metric in known.items() if classifies or not metric.from_classes]
    if asked.lower() not in fitting:
        raise InputError(
            f"the metric {asked} does not suit {model} on this data; choose from "
            f"{', '.join([*own, *fitting, 'FILE.py:FUNCTION'])}"
        )
    return registry.find_metric(asked)
