"""Chooses how static quantization clips ranges, and which layers it leaves in floating point.

Nothing here sees a scored example.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from photofinish import Build
from photofinish.results.stats import digits

from . import float_layers
from .calibration import Observed
from .trials import MAX_ERROR_RATIO, Trial

# Without real data there is no search. Above this output error, at which classifiers start to lose
# F1, these shares of the layers are then tried in floating point, the worst outliers first.
MAX_OUTPUT_ERROR = 0.2
FLOAT_LAYER_SHARES = (0.125, 0.25, 0.5)


@dataclass(frozen=True)
class Setting:
    """A method of clipping ranges, and the layers that stay in floating point.

    Those are the `float_layers`, and any that needs one of the `float_tensors` in 8 bits.
    """

    method: str
    float_tensors: frozenset[str] = frozenset()
    float_layers: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    """A model that can be run in any setting, on its first few calibration batches or on all.

    `inputs` has the tensors to quantize, `needs` the names of those that each layer needs in 8
    bits, and `work` each layer's multiply-adds. `float_inputs` maps a layer to its input, if the
    runtime leaves a layer in floating point only together with that input.
    """

    inputs: Mapping[str, Observed]
    needs: Collection[frozenset[str]]
    work: Mapping[str, float]
    run: Callable[[Setting, int | None], Trial]
    float_inputs: Mapping[str, str] | None = None


def choose(
    build: Build, quantizer: Quantizer, methods: Collection[str]
) -> tuple[Setting, dict[str, Any]]:
    """Return the setting that quantizes most within the build's limit, and its facts."""
    run = functools.cache(quantizer.run)

    def error(setting: Setting) -> float:
        return run(setting, None).error

    plain, *_ = candidates = list(map(Setting, methods))
    best = min(candidates, key=error)
    best = plain if error(best) > MAX_ERROR_RATIO * error(plain) else best
    if (max_error := build.max_calibration_error) is None:
        best = _with_outliers_in_float(best, quantizer, error)
        facts: dict[str, Any] = {"calibration_error": digits(error(best), 3)}
        facts["spared_inputs"] = len(best.float_tensors)
    else:
        settings: dict[tuple[str, ...], Setting] = {(): best}

        def run_without(layers: frozenset[str], count: int | None) -> Trial:
            inputs = quantizer.float_inputs if count is None else None
            tensors = frozenset(inputs[name] for name in layers) if inputs else frozenset()
            trial = run(setting := Setting(method, tensors, layers), count)
            if count is None:
                settings[trial.float_layers] = setting
            return trial

        # Every method runs the same kernels, so it has the first trial's speed.
        whole = replace(run(best, None), speed=run(plain, None).speed)
        method, first = best.method, float_layers.Step("all in 8 bits", whole)
        step, facts = float_layers.search(quantizer.work, run_without, [first], max_error)
        best = settings[step.trial.float_layers]
    tried = run.cache_info().currsize
    return best, {
        "quantization": "static",
        "calibration": best.method,
        "settings_tried": tried,
    } | facts


def _with_outliers_in_float(
    best: Setting, quantizer: Quantizer, error: Callable[[Setting], float]
) -> Setting:
    for share in FLOAT_LAYER_SHARES:
        if error(best) <= MAX_OUTPUT_ERROR:
            break
        trial = Setting(best.method, _worst_outliers(quantizer.inputs, quantizer.needs, share))
        if error(trial) <= MAX_ERROR_RATIO * error(best):
            best = trial
    return best


def _worst_outliers(
    inputs: Mapping[str, Observed], layers: Collection[frozenset[str]], share: float
) -> frozenset[str]:
    """Return the tensors with the worst outliers, until `share` of the layers need one of them.

    One tensor can keep several layers in floating point.
    """
    float_tensors: frozenset[str] = frozenset()
    for name in sorted(inputs, key=lambda name: -inputs[name].outlier_ratio):
        more = float_tensors | {name}
        if sum(not more.isdisjoint(each) for each in layers) > share * len(layers) + 0.25:
            break
        float_tensors = more
    return float_tensors
