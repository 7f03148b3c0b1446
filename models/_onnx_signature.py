"""Reads an ONNX graph's inputs and outputs: their batch axes, their types and its classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from photofinish import InputError
from photofinish.datasets.preprocessing import Input
from photofinish.loading.onnx_interface import Interface, batch_first

# A size is a number if it is fixed, and otherwise its name, which may be empty.
Size = int | str


@dataclass(frozen=True, kw_only=True)
class Signature:
    """A graph's inputs, interface, fixed batch size and classes.

    `classes` has the labels that a classifier's graph holds, in the order of its scores.
    """

    inputs: list[Input]
    interface: Interface
    batch_size: int | None
    classes: list[object]


def read_signature(graph: ir.Graph, file: str, options: Sequence[str]) -> Signature:
    """Read a graph's signature.

    `options` has the values of `--input`, which can fix a scalar input's value.
    """
    values = {str(each.name): each for each in graph.inputs if not each.is_initializer()}
    for value in values.values():
        _check_input(value, file)
    constants = _constants(values, options)
    shapes = {name: _sizes(value) for name, value in values.items() if name not in constants}
    if not shapes:
        raise InputError(f"--input fixes every input of {file}; leave one for the examples")
    batch = _batch_dimension(list(shapes.values()))
    shared = {size for size, count in _occurrences(list(shapes.values())).items() if count > 1}
    axes = {name: _batch_axis(shape, batch, shared) for name, shape in shapes.items()}
    found = {name: axis for name, axis in axes.items() if axis is not None}
    unbatched = tuple(name for name in shapes if name not in found)
    batch_size = _fixed_size({n: shapes[n][axis] for n, axis in found.items()}, unbatched, file)
    moved = {name: axis for name, axis in found.items() if axis}
    outputs, zipped, classes = _outputs(graph, file)
    if moved:
        # A state that comes out must have the layout in which it goes back in.
        for value in (each for each in graph.outputs if each.name not in values):
            if axis := _batch_axis(_sizes(value), batch, shared):
                moved[str(value.name)] = axis
    interface = Interface(
        outputs=outputs, zipped=zipped, batch_axes=moved, unbatched=unbatched, constants=constants
    )
    inputs = [_input(values[name], shape, axes[name]) for name, shape in shapes.items()]
    return Signature(inputs=inputs, interface=interface, batch_size=batch_size, classes=classes)


def _check_input(value: ir.Value, file: str) -> None:
    numbers = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
    if not numbers or value.dtype in (None, ir.DataType.DOUBLE) or value.shape is None:
        raise InputError(
            f"the input {value.name} of {file} is {value.type} of shape {value.shape}; export the "
            "model with FP32 or integer inputs that have a known number of dimensions"
        )


def _constants(values: Mapping[str, Any], options: Sequence[str]) -> dict[str, np.ndarray]:
    constants = {}
    for name, _, text in (each.rpartition("=") for each in options):
        # Without a value, the option states a type or a bound, as it does for any other input.
        if name not in values or len(values[name].shape) or not text.partition(":")[0]:
            continue
        dtype = values[name].dtype.numpy()
        try:
            constants[name] = np.array(float(text) if dtype.kind == "f" else int(text), dtype)
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"the input {name} is a single {dtype}, which {text!r} is not; "
                f"give its value, as in --input {name}=1"
            ) from error
    return constants


def _sizes(value: ir.Value) -> list[Size]:
    return [
        (size if size > 0 else "") if isinstance(size, int) else str(size.value or "")
        for size in value.shape or ()
    ]


def _occurrences(shapes: Sequence[list[Size]]) -> Counter[Size]:
    """Count the inputs in which each named size occurs."""
    return Counter(s for shape in shapes for s in set(shape) if s and isinstance(s, str))


def _batch_dimension(shapes: Sequence[list[Size]]) -> Size:
    """Return the batch's size: one named "batch", else a free first size, else a fixed one."""
    for size in (size for shape in shapes for size in shape):
        if "batch" in str(size).lower():
            return size
    first_sizes = [shape[0] for shape in shapes if shape]
    free = [size for size in first_sizes if isinstance(size, str)]
    if not free:
        return first_sizes[0] if first_sizes else 1
    # In a time-major model, the batch is the one size that the sequence and the state share.
    states = [shape for shape in shapes if shape and isinstance(shape[0], int) and shape[0] > 1]
    in_states = [size for size in _occurrences(states) if _occurrences(shapes)[size] > 1]
    return in_states[0] if in_states and free[0] not in in_states else free[0]


def _batch_axis(shape: list[Size], batch: Size, shared: set[Size]) -> int | None:
    """Return a tensor's batch axis, or None if it has none.

    `shared` sizes occur in several inputs.
    """
    if batch and batch in shape:
        return shape.index(batch)
    free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    if free[:1] == [0]:
        return 0
    # Some exporters give the batch another name, or none, in each tensor.
    if isinstance(batch, str) and len(free) == 1 and shape[free[0]] not in shared:
        return free[0]
    return 0 if shape[:1] == [1] else None


def _fixed_size(sizes: Mapping[str, Size], unbatched: Sequence[str], file: str) -> int | None:
    """Return the only batch size that the graph takes, or None if it takes any.

    An input without a batch axis holds for a whole call, so each example then needs its own call.
    """
    fixed = {name: size for name, size in sizes.items() if isinstance(size, int)}
    largest = max(fixed.values(), default=1)
    without = [*unbatched, *(name for name, size in fixed.items() if size != largest)]
    if without and largest > 1:
        raise InputError(
            f"{file} takes batches of {largest}, and its input {without[0]} has no such "
            f"dimension; if it is a scalar, give its value with --input {without[0]}=VALUE, and "
            "otherwise export the model with a free batch size"
        )
    return largest if fixed or unbatched else None


def _input(value: Any, shape: list[Size], axis: int | None) -> Input:
    sizes = shape if axis is None else batch_first(shape, axis)[1:]
    known = tuple(size if isinstance(size, int) else None for size in sizes)
    return Input(str(value.name), known, value.dtype.numpy().name)


def _outputs(graph: ir.Graph, file: str) -> tuple[tuple[str, ...], tuple[str, ...], list[object]]:
    """Return the outputs to keep, those among them that are dictionaries, and the classes.

    A classifier's scores come first. Its label is left out if it is a text, since the scores and
    the names of the classes say the same.
    """
    zip_maps = [node for node in graph if node.op_type == "ZipMap"]
    texts = [node for node in graph if "classlabels_strings" in node.attributes]
    labels = [_labels(node) for node in zip_maps or texts]
    if any(each != labels[0] for each in labels):
        raise InputError(f"{file} holds classifiers with different classes; export one at a time")
    zipped, tensors = [], []
    for value in graph.outputs:
        if value.producer() in zip_maps:
            zipped.append(str(value.name))
        elif isinstance(value.type, ir.TensorType | None) and value.dtype != ir.DataType.STRING:
            tensors.append(str(value.name))
        elif not (texts and value.dtype == ir.DataType.STRING and len(graph.outputs) > 1):
            raise InputError(
                f"the output {value.name} of {file} is {value.type}, and only tensors of numbers "
                "can be compared; export the model without it"
            )
    return (*zipped, *tensors), tuple(zipped), labels[0] if labels else []


def _labels(node: ir.Node) -> list[object]:
    kinds = (each for name, each in node.attributes.items() if name.startswith("classlabels_"))
    return [label for each in kinds for label in each.value]
