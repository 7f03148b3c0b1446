"""Refuses bad input that shows without PyTorch, before the fork server takes seconds to start.

The workers make the same checks with the same functions, so whatever is unsure here is left to
them.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from photofinish import registry
from photofinish.datasets.locations import check_exists
from photofinish.errors import InputError
from photofinish.loading.model_files import existing_file, is_onnx_file, is_torch_file
from photofinish.loading.user_files import file_of, is_function
from photofinish.request import Request
from photofinish.runs.plugin_names import cached_names, third_party_plugins
from photofinish.scenarios.table import SCENARIOS


def refuse_early(requests: Sequence[Request]) -> None:
    """Refuses unknown names and missing data, and missing files if they leave no model to run."""
    # A third party's plug-in may bring any name, and may take any text as its weights.
    only_built_in = not third_party_plugins()
    faults: list[InputError | None] = []
    for request in requests:
        with contextlib.chdir(request.folder or "."):
            if only_built_in:
                _check_names(request)
            for data in filter(None, (request.data, request.calibration_data)):
                check_exists(data)
            for file in filter(None, (*request.candidates, request.prompts)):
                existing_file(file)
            _check_metric(request, only_built_in)
            weights = request.weights if only_built_in else None
            names = [None] if request.live else request.models
            faults += [_missing_file(name, weights) for name in names]
    if all(faults) and (first := next(iter(faults), None)):
        raise first


def _check_metric(request: Request, only_built_in: bool) -> None:
    if not request.metric or request.live_metric:
        return
    if is_function(request.metric):
        existing_file(file_of(request.metric))
    elif only_built_in:
        # The tasks import their readers' libraries, which no other run should wait for.
        from photofinish.tasks._table import check_metric_name

        check_metric_name(request.metric)


def _check_names(request: Request) -> None:
    """Checks the models and variants, if the cache holds the names of this installation."""
    if not (known := cached_names()):
        return
    scenario = SCENARIOS[request.scenario]
    for name in () if request.live else request.models:
        is_word = re.fullmatch(r"[\w-]+", name) and not Path(name).exists()
        if is_word and name != scenario.default_model and name.lower() not in known["models"]:
            raise registry.unknown("model", name, known["model_entries"])
    scenario.check_variants(request, known["variants"])


def _missing_file(model: str | None, weights: str | None) -> InputError | None:
    try:
        if model and is_function(model):
            existing_file(file_of(model))
        elif model and (is_onnx_file(model) or is_torch_file(model)):
            existing_file(model)
        if weights:
            existing_file(weights)
    except InputError as error:
        return error
    except (OSError, RuntimeError):
        # The worker has a message for a path that cannot even be looked up.
        return None
    return None
