"""Decides which variants a model runs in, on which devices."""

from collections.abc import Sequence
from dataclasses import replace

from photofinish import registry
from photofinish.interfaces import Backend, Model
from photofinish.loading.graph_models import OnnxFile
from photofinish.loading.sampling import Calibrate
from photofinish.request import BASELINE, PlannedVariant, Request
from photofinish.scenarios.inference.specs import ONNX_BASELINE
from photofinish.scenarios.variants import choose_variants, installed_variants
from photofinish.system import doctor


def baseline_of(model: Model) -> str:
    return ONNX_BASELINE if isinstance(model.module, OnnxFile) else BASELINE


def plan_variants(
    model: Model, patterns: Sequence[str] | None, devices: Sequence[str]
) -> list[PlannedVariant]:
    """Lists the variants that get rows, with those of the baseline's own backend first."""
    known, baseline = registry.variants(), baseline_of(model)
    baselines = dict.fromkeys(devices, baseline)
    planned = []
    for each in choose_variants(installed_variants(), patterns, baselines):
        backend, variant = known[each.variant]
        refusal = _refusal(backend, model)
        suits = not refusal and (not variant.suits or variant.suits(model.module))
        if patterns or suits or each.variant == baseline:
            unavailable = refusal or doctor.why_unavailable(each.variant, each.device)
            calibrated = bool(variant.calibrates and variant.calibrates(model.module))
            found = replace(each, calibrated=calibrated, unavailable=unavailable)
            parallel = backend.parallel_builds
            planned.append(replace(found, shapes=variant.shapes, parallel_builds=parallel))
    first = known[baseline][0]
    return sorted(
        planned, key=lambda e: (devices.index(e.device), known[e.variant][0] is not first)
    )


def need_for_calibration(planned: Sequence[PlannedVariant], request: Request) -> Calibrate:
    """Tells whether a variant needs calibration examples, or can only make use of spare ones."""
    runnable, known = [each for each in planned if not each.unavailable], installed_variants()
    if any(each.calibrated for each in runnable):
        return True
    options = (known[each.variant].options for each in runnable if each.variant in known)
    wanted = any(each.get("calibrates_on_spare_examples") for each in options)
    return "if spare" if wanted and not request.from_first_release else False


def _refusal(backend: Backend, model: Model) -> str | None:
    if isinstance(model.module, OnnxFile) and not backend.takes_onnx:
        return "it needs a PyTorch model, and this is an ONNX file"
    if model.decodes and not backend.runs_python:
        return "it needs a graph, and this model's decoding loop runs only in Python"
    return None
