"""What may help a training step, for each thing that can hold it back."""

from collections.abc import Iterator
from dataclasses import replace

from photofinish.training.plan import why_unavailable
from photofinish.training.prepared import Prepared
from photofinish.training.recipes import Recipe

MOST_WORKERS_TRIED = 8


def remedies(bound: str, prepared: Prepared, device: str, cores: int) -> dict[str, Recipe]:
    """In words, each with the baseline's recipe changed so. Only those that can run here."""
    found = _remedies(bound, prepared, device, cores)
    return {action: each for action, each in found if not why_unavailable(prepared, each, device)}


def _remedies(
    bound: str, prepared: Prepared, device: str, cores: int
) -> Iterator[tuple[str, Recipe]]:
    place = prepared.places[device]
    now = place.recipes[0]
    if bound == "input":
        workers = max(2 * now.workers, min(cores, MOST_WORKERS_TRIED), 2)
        yield f"give the DataLoader {workers} workers", replace(now, workers=workers)
    if bound in ("launch", "optimizer"):
        yield "use the fused optimizer", replace(now, fused=True)
    if bound == "launch":
        action = 'compile with mode="reduce-overhead", which replays CUDA graphs'
        yield action, replace(now, compile=True, graphs=True)
    if bound == "compute":
        yield "allow TF32 in matrix products", replace(now, precision="tf32")
    if bound == "compute" and prepared.convolutional and not place.narrow:
        yield "use channels-last convolutions", replace(now, channels_last=True)
    if bound == "bandwidth":
        yield "compile, which fuses element-wise operators", replace(now, compile=True)
    if bound == "capacity":
        yield "checkpoint the activations", replace(now, checkpointing=True)
    if bound in ("compute", "bandwidth", "capacity") and place.narrow:
        layout = ", with channels-last convolutions" * prepared.convolutional
        yield (
            f"train under {place.narrow.upper()} autocast{layout}",
            replace(now, precision=place.narrow, channels_last=prepared.convolutional),
        )
