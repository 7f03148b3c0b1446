"""Chooses the backends' variants that get a row, for the scenarios that run on backends."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from photofinish import registry
from photofinish.interfaces import Backend, Variant
from photofinish.request import PlannedVariant


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A user's own artifact as a variant. `sibling` names a variant of the backend that runs it."""

    variant: Variant
    sibling: str


def arithmetic(precision: str, device: str) -> str:
    """Gives the coarser arithmetic of a row and its baseline, which on a GPU may use TF32."""
    return "tf32" if precision == "fp32" and device != "cpu" else precision


def candidate_name(file: str) -> str:
    return f"candidate:{Path(file).name}"


def unopened_candidates(files: Sequence[str], devices: Sequence[str]) -> list[PlannedVariant]:
    """Stands in for the candidates in a dry run, which reads no file."""
    return [
        PlannedVariant(variant=candidate_name(file), precision="fp32", device=device)
        for device in devices
        for file in files
    ]


def variant_of(name: str, candidates: Mapping[str, Candidate]) -> tuple[Backend, Variant]:
    if candidate := candidates.get(name):
        return registry.variants()[candidate.sibling][0], candidate.variant
    return registry.variants()[name]


def choose_variants(
    known: Mapping[str, Variant],
    patterns: Sequence[str] | None,
    baselines: Mapping[str, str],
    generates: bool = False,
) -> Iterator[PlannedVariant]:
    """Yields each device's baseline, and then the variants that are asked for or are defaults.

    A variant that is asked for gets a row even if it fits none of the devices, to say so.
    """
    kinds = {device.partition(":")[0] for device in baselines}
    only_by_wildcard = set(known) - {pattern.lower() for pattern in patterns or ()}
    for device, baseline in baselines.items():
        kind = device.partition(":")[0]
        for name in registry.select_variants([baseline, *(patterns or ["all"])], known):
            variant = known[name]
            if not patterns:
                wanted = kind in (variant.generates_on if generates else variant.default_on)
            elif variant.only_generates and not generates and name in only_by_wildcard:
                wanted = False
            else:
                wanted = kind in variant.devices or kinds.isdisjoint(variant.devices)
            if wanted or name == baseline:
                yield PlannedVariant(variant=name, precision=variant.precision, device=device)


def installed_variants() -> dict[str, Variant]:
    """Loads the plug-ins, and so belongs in a worker."""
    return {name: variant for name, (_, variant) in registry.variants().items()}
