"""Prepares a language model to generate as one variant does, and rewrites its linear layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from photofinish.errors import Unavailable
from photofinish.interfaces import Decoding, Layer
from photofinish.measure.memory import forget_peaks
from photofinish.scenarios.generation.inspection import Inspection, inspect_model
from photofinish.scenarios.generation.loops import GenerateLoop, Loop
from photofinish.scenarios.generation.specs import Lengths
from photofinish.scenarios.generation.static_loop import StaticLoop, Stepper, stepper_for

Convert = Callable[[Layer], nn.Module | None]


class Engine:
    """Converts and compiles a model in place, and makes generation loops for it.

    `weight_sizes` has the bytes of one weight in each layer.
    """

    def __init__(self, model: Any, decoding: Decoding, calibration: Sequence[int]) -> None:
        self._model, self._decoding, self._device = model, decoding, model.device
        self.inspection = inspect_model(model, calibration)
        weights = {name: model.get_submodule(name).weight for name in self.inspection.input_sizes}
        counts = {name: weight.numel() for name, weight in weights.items()}
        self.weight_sizes = {name: weight.itemsize for name, weight in weights.items()}
        del weights
        self._stepper = self._find_stepper()
        self._facts: dict[str, Any] = {"loop": "static" if self._stepper else "generate"}
        self._facts["activations"] = decoding.loads
        if decoding.loads == "fp32":
            on_gpu = self._device.type == "cuda"
            able = on_gpu and torch.cuda.is_tf32_supported()
            self._facts["tf32"] = able and bool(torch.backends.cuda.matmul.allow_tf32)
        if self._stepper or decoding.convert:
            converted = rewrite_layers(
                model, self.inspection, decoding.convert, merge=bool(self._stepper)
            )
            self.weight_sizes |= dict.fromkeys(converted, 1)
        if self._stepper:
            merged = (group for group in self.inspection.groups if len(group) > 1)
            self._facts["merged_layers"] = sum(map(len, merged))
        if decoding.convert:
            if not converted:
                raise Unavailable("no layer of the model can be converted, so none would be 8-bit")
            share = sum(counts[name] for name in converted) / sum(counts.values())
            self._facts |= {"quantized_ops": len(converted), "quantized_share": round(share, 4)}
        if decoding.loop != "generate" and self._device.type == "cpu":
            # While any weight is mapped from the checkpoint, the replaced ones stay mapped too.
            for weight in model.parameters():
                weight.data = weight.data.clone()
        if self._stepper and decoding.compile:
            for block in self._stepper.blocks:
                decoding.compile(block)

    @property
    def ran(self) -> dict[str, Any]:
        return self._facts | dict(self._decoding.ran())

    def loop(self, batch_size: int, lengths: Lengths) -> Loop:
        """Makes a new loop, which invalidates any earlier one.

        It resets the memory peaks, so that converting and compiling do not count.
        """
        if self._stepper is None:
            forget_peaks(self._device)
            return GenerateLoop(self._model, lengths.beams)
        loop = StaticLoop(self._stepper, batch_size, lengths)
        for step in loop.steps:
            step()
        forget_peaks(self._device)
        if self._decoding.replay:
            loop.steps = [self._decoding.replay(step) for step in loop.steps]
        return loop

    def _find_stepper(self) -> Stepper | None:
        try:
            return None if self._decoding.loop == "generate" else stepper_for(self._model)
        except Unavailable:
            if self._decoding.loop == "static":
                raise
            return None


def rewrite_layers(model: Any, found: Inspection, convert: Convert | None, merge: bool) -> set[str]:
    """Converts linear layers and, with `merge`, makes one product of those with one input.

    Returns the names of the layers that `convert` has replaced.
    """
    head = model.get_output_embeddings()
    converted: set[str] = set()
    for names in found.groups if merge else [[name] for name in found.input_sizes]:
        members = [model.get_submodule(name) for name in names]
        linear, sizes = _joined(members), found.input_sizes[names[0]]
        layer = Layer(linear=linear, input_sizes=sizes, is_output=members[0] is head)
        product = convert(layer) if convert else None
        converted |= set() if product is None else set(names)
        widths = [len(_weight(each)) for each in members]
        shared = SharedProduct(linear if product is None else product)
        for index, name in enumerate(names):
            start = sum(widths[:index])
            bounds = start, start + widths[index], sum(widths)
            model.set_submodule(name, ProductSlice(shared, *bounds, linear.weight.new_empty(0)))
        del members, linear, layer
        if model.device.type == "cuda":
            # Otherwise the next product would reuse the originals' segments and keep them reserved.
            torch.cuda.empty_cache()
    return converted


class SharedProduct(nn.Module):
    """A merged product, which holds its output while its slices are being read."""

    def __init__(self, product: nn.Module) -> None:
        super().__init__()
        self.product = product
        self.output: Any = None


class ProductSlice(nn.Module):
    """One layer's columns of a product, which the first slice computes and the last frees."""

    def __init__(
        self, shared: SharedProduct, start: int, stop: int, width: int, like: Tensor
    ) -> None:
        super().__init__()
        self.shared = shared
        self.start, self.stop, self.last = start, stop, stop == width
        # Some models ask a layer's weight which type their activations should have.
        self.weight = like

    def forward(self, input: Tensor) -> Tensor:
        if self.start == 0 and self.last:
            return self.shared.product(input)
        whole = self.shared.output if self.start else self.shared.product(input)
        self.shared.output = None if self.last else whole
        return whole[..., self.start : self.stop]


def _joined(layers: Sequence[Any]) -> nn.Linear:
    if len(layers) == 1 and isinstance(layers[0], nn.Linear):
        return layers[0]
    weights = [_weight(each) for each in layers]
    linear = nn.Linear(weights[0].shape[1], sum(map(len, weights)), bias=False, device="meta")
    linear.weight = nn.Parameter(torch.cat(weights).contiguous(), requires_grad=False)
    if any(each.bias is not None for each in layers):
        biases = [_weight(e)[:, 0] * 0 if e.bias is None else e.bias for e in layers]
        linear.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
    return linear


def _weight(layer: Any) -> Tensor:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight
