"""Chooses each device's baseline and variants for generation, and measures its ceilings."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import psutil
import torch

from photofinish import registry
from photofinish.interfaces import Decoding
from photofinish.loading.language_models import DTYPES
from photofinish.measure import ceilings
from photofinish.request import BASELINE, PlannedVariant
from photofinish.results.schema import Ceilings
from photofinish.scenarios.variants import choose_variants, installed_variants
from photofinish.system import doctor
from photofinish.system.machine import missing_device

# Of a device's memory. The rest is left for the cache and the activations.
MAX_FOR_WEIGHTS = 0.7
NO_GENERATION = "this backend does not generate text; `photofinish list` shows those that do"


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
    patterns: Sequence[str] | None, baselines: Mapping[str, str]
) -> list[PlannedVariant]:
    """Each device's baseline comes first. A variant that was asked for always gets a row."""
    chosen = choose_variants(installed_variants(), patterns, baselines, lambda v: v.generates_on)
    return [replace(each, unavailable=_why_unavailable(each)) for each in chosen]


def _why_unavailable(planned: PlannedVariant) -> str | None:
    if not registry.variants()[planned.variant][0].decoding:
        return NO_GENERATION
    return doctor.why_unavailable(planned.variant, planned.device)


def decoding_of(name: str, device: torch.device) -> Decoding:
    backend, variant = registry.variants()[name]
    if backend.decoding is None:
        raise ValueError(NO_GENERATION)
    return backend.decoding(variant, device)


def ceilings_for(planned_variants: Sequence[PlannedVariant]) -> dict[tuple[str, str], Ceilings]:
    """Measures the ceilings for each device and variant.

    INT8 products on a CPU get no compute ceiling, since only floating-point ones are measured.
    """
    bandwidth, tflops = functools.cache(ceilings.bandwidth_gb_s), functools.cache(ceilings.tflops)
    found = {}
    for planned_variant in (each for each in planned_variants if not each.unavailable):
        device = torch.device(planned_variant.device)
        loads = decoding_of(planned_variant.variant, device).loads
        in_integers = planned_variant.precision == "int8" and device.type == "cpu"
        found[planned_variant.device, planned_variant.variant] = Ceilings(
            bandwidth_gb_s=bandwidth(device),
            tflops=None if in_integers else tflops(device, DTYPES[loads]),
        )
    return found
