"""Chooses each device's baseline and variants for generation, and measures its ceilings."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import psutil
import torch

from photofinish import registry
from photofinish.errors import InputError
from photofinish.interfaces import Decoding, Engine
from photofinish.loading.language_models import DTYPES
from photofinish.measure import ceilings
from photofinish.request import BASELINE, PlannedVariant, Request
from photofinish.results.schema import Ceilings
from photofinish.scenarios.candidates import planned_candidates
from photofinish.scenarios.variants import (
    Candidate,
    choose_variants,
    installed_variants,
    variant_of,
)
from photofinish.system import doctor
from photofinish.system.machine import missing_device

# Of a device's memory. The rest is left for the cache and the activations.
MAX_FOR_WEIGHTS = 0.7


def baseline_on(device: str, parameters: int, asked: str | None) -> str:
    """Chooses FP32 where its weights fit, and otherwise the 16-bit type that the device has."""
    if asked or missing_device(device):
        return asked or BASELINE
    if device == "cpu":
        total, has_bf16 = psutil.virtual_memory().total, True
    else:
        properties = torch.cuda.get_device_properties(device)
        total, has_bf16 = properties.total_memory, properties.major >= 8
    if 4 * parameters <= MAX_FOR_WEIGHTS * total:
        return BASELINE
    return "eager-bf16" if has_bf16 else "eager-fp16"


def plan_variants(
    request: Request,
    baselines: Mapping[str, str],
    architecture: str,
    candidates: Mapping[str, Candidate],
) -> list[PlannedVariant]:
    """Each device's baseline comes first. A variant that was asked for always gets a row."""
    planned = []
    for each in choose_variants(installed_variants(), request.backends, baselines, generates=True):
        refusal = _refusal(registry.variants()[each.variant][0].engine, request, architecture)
        if request.backends or not refusal:
            absent = doctor.why_unavailable(each.variant, each.device, generates=True)
            planned.append(replace(each, unavailable=refusal or absent))
    for each in planned_candidates(candidates, list(baselines), generates=True):
        backend, variant = variant_of(each.variant, candidates)
        if not variant.only_generates:
            raise InputError(f"the {each.variant} file cannot generate text; give a .gguf file")
        refusal = _refusal(backend.engine, request, architecture)
        planned.append(replace(each, unavailable=refusal or each.unavailable))
    return planned


def _refusal(engine: Engine | None, request: Request, architecture: str) -> str | None:
    if engine is None:
        return None
    if (request.beams or 1) > 1 or request.phase == "decode":
        return "an engine decodes greedily and runs whole requests; leave out --beams and --phase"
    return engine.unsupported(architecture)


def decoding_of(name: str, device: torch.device) -> Decoding:
    backend, variant = registry.variants()[name]
    if backend.decoding is None:
        raise ValueError(doctor.NO_GENERATION)
    return backend.decoding(variant, device)


def ceilings_for(planned_variants: Sequence[PlannedVariant]) -> dict[tuple[str, str], Ceilings]:
    """Measures the ceilings for each device and variant, except for engines, whose work is unknown.

    INT8 products on a CPU get no compute ceiling, since only floating-point ones are measured.
    """
    bandwidth, tflops = functools.cache(ceilings.bandwidth_gb_s), functools.cache(ceilings.tflops)
    found = {}
    in_torch = {name for name, (backend, _) in registry.variants().items() if not backend.engine}
    for planned_variant in (
        e for e in planned_variants if e.variant in in_torch and not e.unavailable
    ):
        device = torch.device(planned_variant.device)
        loads = decoding_of(planned_variant.variant, device).loads
        in_integers = planned_variant.precision == "int8" and device.type == "cpu"
        found[planned_variant.device, planned_variant.variant] = Ceilings(
            bandwidth_gb_s=bandwidth(device),
            tflops=None if in_integers else tflops(device, DTYPES[loads]),
        )
    return found
