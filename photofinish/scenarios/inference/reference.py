"""Takes the reference: the outputs of the model as the user gave it, in its own types.

Three copies stand between that model and a row, and each is held against the one before: the copy
in the worker that prepares it, the FP32 module that backends get, and that module once a fresh
worker has loaded it.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from photofinish.datasets.store import Store
from photofinish.errors import InputError, one_line
from photofinish.loading import signatures
from photofinish.loading.modules import float_types, named_outputs, on_host
from photofinish.loading.state import kept_state, seeded, state_tensors
from photofinish.loading.user_files import set_import_path
from photofinish.measure.outputs import stacked, write_outputs
from photofinish.quality.check import ERROR_LIMITS, NOISE_FACTOR, fault_of
from photofinish.quality.distances import distance, output_error, outputs_agree, sketch
from photofinish.results.schema import Sketch
from photofinish.results.stats import digits
from photofinish.scenarios.inference.specs import Prepared

REFERENCE_FILE = "reference.pkl"
EXAMPLES = 8
PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
# Two calls of a deterministic model may still add in another order.
ROUNDING = 1e-5

Batch = dict[str, torch.Tensor]
Outputs = list[np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The model's `outputs` on a few `batches`, and what those calls showed of its behaviour.

    `fp32_outputs` are those of the module that backends get. `noise` is the output error between
    two passes of a random model. `wrap` lets the user's bare module take the batches by name.
    """

    batches: list[Batch]
    outputs: Outputs
    fp32_outputs: Outputs
    output_names: list[str]
    float_type: torch.dtype | None
    precision: str
    wrap: Callable[[nn.Module], nn.Module] | None
    noise: float = 0
    keeps_state: bool = False
    changed_inputs: list[str] = field(default_factory=list)

    @property
    def sketches(self) -> list[Sketch]:
        # Another CPU rounds 16-bit arithmetic in its own way.
        noise = self.noise + (0 if self.precision == "fp32" else ERROR_LIMITS[self.precision])
        return [replace(sketch(each, len(each)), noise=digits(noise, 2)) for each in self.outputs]

    @property
    def warnings(self) -> Iterator[str]:
        if self.noise:
            yield (
                "The model is random, as with dropout left on: two passes over the same inputs "
                f"differ by an output error of {self.noise:.2g}. Variants are checked only to "
                "within that noise, and may draw other random numbers or none."
            )
        if self.keeps_state:
            yield (
                "The model keeps state between calls, so its answers depend on earlier inputs. "
                "Each row starts from the state that it was given in; a traced graph may not "
                "carry that state on."
            )
        if self.changed_inputs:
            yield (
                f"The model changes its input {', '.join(self.changed_inputs)} in place, so each "
                "call works on a copy, whose time is included."
            )


def take_reference(
    given: nn.Module, fp32: nn.Module, store: Store, sizes: Sequence[int]
) -> Reference:
    """Runs the model as given on the first examples, at the first batch size that it takes."""
    for size in sizes[:-1]:
        with contextlib.suppress(Exception):
            return _reference_at(given, fp32, store, size)
    return _reference_at(given, fp32, store, sizes[-1])


def _reference_at(given: nn.Module, fp32: nn.Module, store: Store, size: int) -> Reference:
    starts = range(0, max(min(EXAMPLES, store.count), 2 * size), size)
    float_type = _float_type(given, batch_at(store, 0, size))
    batches = [batch_at(store, start, size, float_type) for start in starts]
    inputs = _copy(batches[0])
    with torch.no_grad(), kept_state(given), seeded(1):
        before = torch.get_rng_state()
        named = named_outputs(given, inputs)
        draws = not torch.equal(before, torch.get_rng_state())
        first = [on_host(each, size) for _, each in named]
    outputs = run(given, batches)
    differs = not _agree(
        first, [a[tuple(map(slice, b.shape))] for a, b in zip(outputs, first, strict=True)]
    )
    noise = largest_error(run(given, batches, seed=1), outputs) if draws or differs else 0
    noise = min(noise, 2.0) if noise > ROUNDING else 0
    narrowed = [as_fp32(batch) for batch in batches]
    same = given is fp32 and all(each.dtype != torch.float64 for each in batches[0].values())
    kinds = [PRECISIONS.get(each, "fp32") for each in float_types(given)]
    return Reference(
        batches=batches,
        outputs=outputs,
        fp32_outputs=outputs if same else _fp32_outputs(fp32, narrowed),
        output_names=[name for name, _ in named],
        float_type=float_type,
        precision=max(kinds, key=ERROR_LIMITS.__getitem__, default="fp32"),
        wrap=signatures.wrapper_of(given),
        noise=noise,
        keeps_state=_keeps_state(given, batches, trust_outputs=not noise),
        changed_inputs=[name for name, each in inputs.items() if each._version],
    )


def narrowing_error(
    reference: Reference, given: nn.Module, fp32: nn.Module, store: Store, folder: Path
) -> tuple[float, str | None]:
    """Gives the FP32 module's output error against the reference, and why it is wrong if it is.

    FP32 may fail a float64 model on rare inputs only, so such a model runs on every example.
    """
    if reference.fp32_outputs is reference.outputs:
        return 0, None
    if not reference.fp32_outputs:
        return np.inf, "it does not run"
    sides: Sequence[Sequence] = reference.fp32_outputs, reference.outputs
    if reference.precision == "fp32":
        size = len(next(iter(reference.batches[0].values())))

        def batches() -> Iterator[Batch]:
            starts = range(0, store.count, size)
            return (batch_at(store, start, size, reference.float_type) for start in starts)

        sides = (
            write_outputs(calls(fp32, map(as_fp32, batches())), folder / "fp32-outputs"),
            write_outputs(calls(given, batches()), folder / "given-outputs"),
        )
    if [each.shape for each in sides[0]] != [each.shape for each in sides[1]]:
        return np.inf, "its outputs have other shapes"
    found = [distance(*pair) for pair in zip(*sides, strict=True)]
    fault = fault_of(found, ERROR_LIMITS[reference.precision], reference.precision, reference.noise)
    if any(each.non_finite for each in found):
        fault = "its outputs are not finite"
    return max(each.error for each in found), fault


def save_reference(reference: Reference, folder: Path) -> None:
    (folder / REFERENCE_FILE).write_bytes(pickle.dumps(reference))


def check_fresh_worker(prepared: Prepared) -> None:
    """Refuses a model that answers differently in a worker that has not built it, as rows do."""
    if not (reference := _stored(prepared)) or not reference.fp32_outputs:
        return
    set_import_path(prepared.import_path)
    flat = torch.load(prepared.module_file, weights_only=False)
    try:
        outputs = run(flat.model, [as_fp32(batch) for batch in reference.batches])
    except Exception as error:
        raise InputError(_other_model(prepared.name, f"fails ({one_line(error)})")) from error
    _refuse_if_far(prepared.name, outputs, reference.fp32_outputs, "fp32", reference.noise)


def check_live_module(module: nn.Module, prepared: Prepared) -> None:
    """Refuses a copy that answers differently from the module in the caller's own process."""
    if not (reference := _stored(prepared)):
        return
    device = next((each.device for each in module.state_dict().values()), torch.device("cpu"))
    batches = [{name: each.to(device) for name, each in b.items()} for b in reference.batches]
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        outputs = run(reference.wrap(module) if reference.wrap else module, batches)
    except Exception as error:
        raise InputError(
            f"{prepared.name} fails in this process ({one_line(error)}), so its copy cannot be "
            "checked against it; move it to one device, or give it as file.py:function"
        ) from error
    finally:
        for layer, training in modes:
            layer.training = training
    precision = reference.precision
    if precision == "fp32" and device.type != "cpu":
        precision = "tf32"
    _refuse_if_far(prepared.name, reference.outputs, outputs, precision, reference.noise)


def run(module: nn.Module, batches: Iterable[Batch], seed: int = 0) -> Outputs:
    """Gives each output over all batches, padded with zeros where their sizes differ.

    The module and the batches stay as they were.
    """
    outputs = zip(*calls(module, batches, seed), strict=True)
    return [stacked([row for batch in each for row in batch]) for each in outputs]


def batch_at(store: Store, start: int, size: int, float_type: torch.dtype | None = None) -> Batch:
    batch = {name: torch.from_numpy(array) for name, array in store.read(start, size).items()}
    return _cast(batch, float_type) if float_type else batch


def as_fp32(batch: Batch) -> Batch:
    return _cast(batch, torch.float32)


def largest_error(outputs: Outputs, reference: Outputs) -> float:
    if len(outputs) != len(reference):
        return np.inf
    # A NaN that both have is a fault for the baseline's row to report, and no difference.
    pairs = (
        (np.where(both, 0, a), np.where(both, 0, b))
        for a, b in zip(outputs, reference, strict=True)
        for both in [a.shape == b.shape and np.isnan(a) & np.isnan(b)]
    )
    return max((output_error(*pair) for pair in pairs), default=0)


def calls(module: nn.Module, batches: Iterable[Batch], seed: int = 0) -> Iterator[Outputs]:
    """Yields each batch's outputs, starting from the module's present state."""
    with torch.no_grad(), kept_state(module), seeded(seed):
        for batch in batches:
            yield _call(module, batch)


def _call(module: nn.Module, batch: Batch) -> Outputs:
    size = len(next(iter(batch.values())))
    return [on_host(each, size) for _, each in named_outputs(module, _copy(batch))]


def _fp32_outputs(module: nn.Module, batches: list[Batch]) -> Outputs:
    """Gives no output for a model that needs its own types, as one that calls `.double()` does."""
    with contextlib.suppress(RuntimeError):
        return run(module, batches)
    return []


def _float_type(module: nn.Module, batch: Batch) -> torch.dtype | None:
    """Gives None if the model takes the inputs as they are, and otherwise its weights' type."""
    floats = {each.dtype for each in batch.values() if each.is_floating_point()}
    own = next(iter(float_types(module)), torch.float32)
    if floats <= {own}:
        return None
    try:
        run(module, [batch])
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return own
    return None


@torch.no_grad()
def _keeps_state(module: nn.Module, batches: list[Batch], trust_outputs: bool) -> bool:
    """Gives the model one batch, another, and the first again, and looks for any difference."""
    with kept_state(module), seeded(0):
        first = _call(module, batches[0])
        tensors = [each.clone() for each in state_tensors(module)]
        _call(module, batches[1])
        again = _call(module, batches[0])
        pairs = zip(state_tensors(module), tensors, strict=False)
        moved = any(a.shape != b.shape or not a.isclose(b, equal_nan=True).all() for a, b in pairs)
    return trust_outputs and (moved or not _agree(again, first))


def _agree(outputs: Outputs, others: Outputs) -> bool:
    return all(outputs_agree(*pair, ROUNDING) for pair in zip(outputs, others, strict=True))


def _refuse_if_far(name: str, ours: Outputs, theirs: Outputs, precision: str, noise: float) -> None:
    if (error := largest_error(ours, theirs)) > ERROR_LIMITS[precision] + NOISE_FACTOR * noise:
        raise InputError(_other_model(name, f"has an output error of {error:.2g}"))


def _other_model(name: str, finding: str) -> str:
    return (
        f"a copy of {name} in another process {finding} against the model itself, so another "
        "model would be measured. It depends on something that is not copied with it, such as a "
        "patched function or a library's setting; make that an attribute of the model, or set it "
        "where its file is imported"
    )


def _stored(prepared: Prepared) -> Reference | None:
    file = prepared.module_file.with_name(REFERENCE_FILE)
    return pickle.loads(file.read_bytes()) if file.exists() else None


def _cast(batch: Batch, dtype: torch.dtype) -> Batch:
    return {k: each.to(dtype) if each.is_floating_point() else each for k, each in batch.items()}


def _copy(batch: Batch) -> Batch:
    return {name: each.clone() for name, each in batch.items()}
