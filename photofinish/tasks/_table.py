"""Finds the tasks in this package, and the metrics that `--metric` can name."""

import functools
import importlib
import pkgutil
from pathlib import Path

from photofinish import registry
from photofinish.tasks._task import TaskType


@functools.cache
def tasks() -> list[TaskType]:
    """Lists the tasks. Those that can take any model come last, so that others are asked first."""
    names = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (importlib.import_module(f".{n}", __package__) for n in names if n[0] != "_")
    return sorted((each.TASK for each in modules), key=lambda task: bool(task.for_targets))


def check_metric_name(name: str) -> None:
    """Refuses a name that neither a registered metric nor a task's has."""
    known = [*registry.metrics(), *(metric.name for task in tasks() for metric in task.metrics)]
    if name.lower() not in map(str.lower, known):
        raise registry.unknown("metric", name, list(dict.fromkeys(known)))
