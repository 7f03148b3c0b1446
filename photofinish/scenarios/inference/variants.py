"""Which variants a model meets on which devices."""

from collections.abc import Sequence

from photofinish import registry
from photofinish.interfaces import Model
from photofinish.loading.graph_models import OnnxFile
from photofinish.request import BASELINE, PlannedVariant
from photofinish.scenarios.inference.specs import ONNX_BASELINE
from photofinish.system import doctor


def baseline_of(model: Model) -> str:
    return ONNX_BASELINE if isinstance(model.module, OnnxFile) else BASELINE


def plan_variants(
    model: Model, patterns: Sequence[str] | None, devices: Sequence[str]
) -> list[PlannedVariant]:
    """A variant that was asked for gets a row even where it fits none of the devices."""
    known, baseline = registry.variants(), baseline_of(model)
    asked = registry.select_variants([baseline, *(patterns or ["all"])])
    asked.sort(key=lambda name: known[name][0] is not known[baseline][0])
    planned_variants = []
    for device in devices:
        for name in asked:
            backend, variant = known[name]
            takes_it = backend.takes_onnx or baseline == BASELINE
            suits = patterns or (takes_it and (not variant.suits or variant.suits(model.module)))
            wanted = registry.enters(variant, device, devices, bool(patterns), generating=False)
            if name == baseline or (wanted and suits):
                refusal = None if takes_it else "it needs a PyTorch model, and this is an ONNX file"
                planned_variant = PlannedVariant(
                    variant=name,
                    precision=variant.precision,
                    device=device,
                    calibrated=bool(variant.calibrates and variant.calibrates(model.module)),
                    unavailable=refusal or doctor.why_unavailable(name, device),
                )
                planned_variants.append(planned_variant)
    return planned_variants
