"""Which variants a model meets on which devices."""

from collections.abc import Sequence

from photofinish import registry
from photofinish.interfaces import Model
from photofinish.loading.graph_models import OnnxFile
from photofinish.request import BASELINE, Entrant
from photofinish.scenarios.inference.specs import ONNX_BASELINE
from photofinish.system import doctor


def baseline_of(model: Model) -> str:
    return ONNX_BASELINE if isinstance(model.module, OnnxFile) else BASELINE


def entrants_for(
    model: Model, patterns: Sequence[str] | None, devices: Sequence[str]
) -> list[Entrant]:
    """A variant that was asked for gets a row even where it fits none of the devices."""
    known, baseline = registry.variants(), baseline_of(model)
    asked = registry.select_variants([baseline, *(patterns or ["all"])])
    asked.sort(key=lambda name: known[name][0] is not known[baseline][0])
    entrants = []
    for device in devices:
        for name in asked:
            backend, variant = known[name]
            takes_it = backend.takes_onnx or baseline == BASELINE
            suits = patterns or (takes_it and (not variant.suits or variant.suits(model.module)))
            wanted = registry.enters(variant, device, devices, bool(patterns), generating=False)
            if name == baseline or (wanted and suits):
                refusal = None if takes_it else "it needs a PyTorch model, and this is an ONNX file"
                entrant = Entrant(
                    variant=name,
                    precision=variant.precision,
                    device=device,
                    calibrated=bool(variant.calibrates and variant.calibrates(model.module)),
                    unavailable=refusal or doctor.why_unavailable(name, device),
                )
                entrants.append(entrant)
    return entrants
