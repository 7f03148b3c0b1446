"""Which variants a model meets on which devices."""

from collections.abc import Sequence

from photofinish import catalog, registry
from photofinish.inference.opaque import OnnxFile
from photofinish.inference.prepared import ONNX_BASELINE
from photofinish.interfaces import Model
from photofinish.request import BASELINE, Entrant


def baseline_of(model: Model) -> str:
    return ONNX_BASELINE if isinstance(model.module, OnnxFile) else BASELINE


def entrants_for(
    model: Model, patterns: Sequence[str] | None, devices: Sequence[str]
) -> list[Entrant]:
    """A variant that was asked for gets a row even where it fits none of the devices."""
    known, baseline = registry.variants(), baseline_of(model)
    asked = registry.select_variants([baseline, *(patterns or ["all"])])
    asked.sort(key=lambda name: known[name][0] is not known[baseline][0])
    kinds = {catalog.device_type(device) for device in devices}
    entrants = []
    for device in devices:
        kind = catalog.device_type(device)
        for name in asked:
            backend, variant = known[name]
            takes_it = backend.takes_onnx or baseline == BASELINE
            if patterns:
                wanted = kind in variant.devices or not kinds & set(variant.devices)
            else:
                suits = variant.suits is None or variant.suits(model.module)
                wanted = name == baseline or (kind in variant.default_on and suits and takes_it)
            if wanted:
                refusal = None if takes_it else "it needs a PyTorch model, and this is an ONNX file"
                entrant = Entrant(
                    variant=name,
                    precision=variant.precision,
                    device=device,
                    calibrated=bool(variant.calibrates and variant.calibrates(model.module)),
                    unavailable=refusal or catalog.why_unavailable(name, device),
                )
                entrants.append(entrant)
    return entrants
