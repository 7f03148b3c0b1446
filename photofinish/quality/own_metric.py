"""Turns a user's own function into a `Metric`, from `FILE.py:FUNCTION` or from Python."""

import pickle
from pathlib import Path
from typing import Any

import cloudpickle

from photofinish.errors import InputError, one_line
from photofinish.interfaces import Metric
from photofinish.loading.model_files import existing_file
from photofinish.loading.user_files import file_of, is_function, load_function
from photofinish.request import Request
from photofinish.storage.cache import digest_files


def is_own_metric(request: Request) -> bool:
    return bool(request.live_metric or is_function(request.metric or ""))


def as_metric(given: Any) -> Metric:
    """Returns a `Metric` as it is, and names a plain function's metric after the function."""
    if isinstance(given, Metric):
        return given
    name = getattr(getattr(given, "func", given), "__name__", type(given).__name__).strip("<>")
    return Metric(name=name, title=name, function=given)


def pickled(metric: Metric) -> bytes:
    """Pickles a metric with the user's own code, which another process could not import."""
    from photofinish.loading.pickling import own_code_included

    try:
        with own_code_included(photofinish_too=False):
            return cloudpickle.dumps(metric)
    except Exception as error:
        raise InputError(
            f"the metric {metric.name} cannot be copied to another process ({one_line(error)}); "
            "make sure that it holds no open file, lock or connection"
        ) from error


def load_own_metric(request: Request) -> tuple[Metric, str]:
    """Returns the request's own metric, and the hash of its file or else of its code."""
    if request.live_metric:
        from photofinish.loading.fingerprint import fingerprint

        metric = pickle.loads(Path(request.live_metric).read_bytes())
        return metric, fingerprint(metric)
    spec = str(request.metric)
    try:
        function = load_function(spec, "scores outputs against labels")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot import the metric {spec} ({one_line(error)}); repair it"
        ) from error
    return as_metric(function), digest_files([existing_file(file_of(spec))])
