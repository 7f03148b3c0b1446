"""Turns the user's limits on quality into a limit on the output error, for quantization to aim at.

A few dozen calibration examples cannot show a loss of 0.01 in a metric, but they do show the output
error. The scored examples still decide whether the row is sound.
"""

import math

from photofinish.request import Request
from photofinish.results.ranking import STAND_INS
from photofinish.results.schema import Limits
from photofinish.scenarios.inference.specs import Prepared

# Up to this error, models seldom lose this much of a metric. The loss grows with its square.
USUAL_DROP, ERROR_AT_USUAL_DROP = 0.01, 0.125
# About this share of the error is the share of predictions that change.
FLIPS_PER_ERROR = 0.1
# The scored examples may have a larger error than the calibration examples.
MARGIN = 0.9


def max_calibration_error(prepared: Prepared, request: Request) -> float | None:
    """Gives None where the error says nothing about quality, or nothing can show the error."""
    params = prepared.params
    is_real = not params["random_weights"] and params["dataset"] not in STAND_INS
    can_compare = not (prepared.behaviour.noise or prepared.layout.counted)
    if not (is_real and can_compare and prepared.calibration) or request.from_first_release:
        return None
    limits = Limits().with_options(request.limits or {})
    errors = {
        "min_agreement": (1 - limits.min_agreement) / FLIPS_PER_ERROR,
        "min_cosine": MARGIN * math.sqrt(2 * (1 - limits.min_cosine)),
        "max_output_error": MARGIN * limits.max_output_error,
    }
    applying = [errors[name] for name in limits.typed if name in errors]
    if prepared.labels is not None or prepared.metrics:
        typed = (getattr(limits, name) for name in limits.typed if name.endswith("_drop"))
        drop = min(typed, default=USUAL_DROP)
        return min([ERROR_AT_USUAL_DROP * math.sqrt(drop / USUAL_DROP), *applying])
    if prepared.classifies:
        return min([errors["min_agreement"], *applying])
    return min([errors["min_cosine"], errors["max_output_error"], *applying])
