"""Chooses the backends' variants that get a row, for the scenarios that run on backends."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from photofinish import registry
from photofinish.interfaces import Variant
from photofinish.request import PlannedVariant


def choose_variants(
    known: Mapping[str, Variant],
    patterns: Sequence[str] | None,
    baselines: Mapping[str, str],
    default_on: Callable[[Variant], Sequence[str]],
) -> Iterator[PlannedVariant]:
    """Yields each device's baseline, and then the variants that are asked for or are defaults.

    A variant that is asked for gets a row even if it fits none of the devices, to say so.
    """
    kinds = {device.partition(":")[0] for device in baselines}
    for device, baseline in baselines.items():
        kind = device.partition(":")[0]
        for name in registry.select_variants([baseline, *(patterns or ["all"])], known):
            variant = known[name]
            if patterns:
                wanted = kind in variant.devices or kinds.isdisjoint(variant.devices)
            else:
                wanted = kind in default_on(variant)
            if wanted or name == baseline:
                yield PlannedVariant(variant=name, precision=variant.precision, device=device)


def installed_variants() -> dict[str, Variant]:
    """Loads the plug-ins, and so belongs in a worker."""
    return {name: variant for name, (_, variant) in registry.variants().items()}
