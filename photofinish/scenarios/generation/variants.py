"""Which variants generate on which devices, against what baseline and under what ceilings."""

import functools
from collections.abc import Mapping, Sequence

import psutil
import torch

from photofinish import registry
from photofinish.interfaces import Decoding
from photofinish.loading.language_models import DTYPES
from photofinish.measure import ceilings
from photofinish.request import BASELINE, Entrant
from photofinish.results.schema import Ceilings
from photofinish.system import doctor
from photofinish.system.machine import missing_device

# Of a device's memory. The rest is left for the cache and the activations.
MOST_FOR_WEIGHTS = 0.7
NO_GENERATION = "this backend does not generate text; `photofinish list` shows those that do"


def baseline_on(device: str, parameters: int, asked: str | None) -> str:
    """FP32 where its weights fit, and otherwise the 16 bits that the device has."""
    if asked or missing_device(device):
        return asked or BASELINE
    if device == "cpu":
        total, has_bf16 = psutil.virtual_memory().total, True
    else:
        properties = torch.cuda.get_device_properties(device)
        total, has_bf16 = properties.total_memory, properties.major >= 8
    if 4 * parameters <= MOST_FOR_WEIGHTS * total:
        return BASELINE
    return "eager-bf16" if has_bf16 else "eager-fp16"


def entrants_for(patterns: Sequence[str] | None, baselines: Mapping[str, str]) -> list[Entrant]:
    """Each device's baseline comes first. A variant that was asked for always gets a row."""
    known = registry.variants()
    entrants = []
    for device, baseline in baselines.items():
        for name in registry.select_variants([baseline, *(patterns or ["all"])]):
            backend, variant = known[name]
            wanted = registry.enters(variant, device, baselines, bool(patterns), generating=True)
            if name == baseline or wanted:
                entrant = Entrant(
                    variant=name,
                    precision=variant.precision,
                    device=device,
                    calibrated=False,
                    unavailable=doctor.why_unavailable(name, device)
                    if backend.decoding
                    else NO_GENERATION,
                )
                entrants.append(entrant)
    return entrants


def decoding_of(name: str, device: torch.device) -> Decoding:
    backend, variant = registry.variants()[name]
    if backend.decoding is None:
        raise ValueError(NO_GENERATION)
    return backend.decoding(variant, device)


def ceilings_for(entrants: Sequence[Entrant]) -> dict[tuple[str, str], Ceilings]:
    """By device and variant. Products in INT8 have no ceiling among the floating-point ones."""
    bandwidth, tflops = functools.cache(ceilings.bandwidth_gb_s), functools.cache(ceilings.tflops)
    found = {}
    for entrant in (each for each in entrants if not each.unavailable):
        device = torch.device(entrant.device)
        loads = decoding_of(entrant.variant, device).loads
        in_integers = entrant.precision == "int8" and device.type == "cpu"
        found[entrant.device, entrant.variant] = Ceilings(
            bandwidth_gb_s=bandwidth(device),
            tflops=None if in_integers else tflops(device, DTYPES[loads]),
        )
    return found
