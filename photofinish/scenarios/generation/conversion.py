"""Prepares a language model to generate as one variant does, and rewrites its linear layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from photofinish.errors import Unavailable
from photofinish.interfaces import Decoding, Layer
from photofinish.measure.memory import forget_peaks
from photofinish.scenarios.generation.inspection import Inspection, inspect_model
from photofinish.scenarios.generation.layer_inputs import LayerInputs
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import GenerateLoop, Loop
from photofinish.scenarios.generation.shared_products import ProductSlice, SharedProduct
from photofinish.scenarios.generation.static_loop import StaticLoop, Stepper, stepper_for

Convert = Callable[[Layer], nn.Module | None]


class ConvertedModel:
    """Converts and compiles a model in place, and makes generation loops for it.

    `weight_sizes` has the bytes of one weight in each layer. A trained model calibrates on `text`,
    and if that is empty on a text of its own.
    """

    def __init__(
        self,
        model: Any,
        decoding: Decoding,
        calibration: Sequence[int],
        text: Sequence[int] | None = None,
    ) -> None:
        self.model, self._decoding, self._device = model, decoding, model.device
        self.inspection = inspect_model(model, calibration)
        weights = {name: model.get_submodule(name).weight for name in self.inspection.input_sizes}
        counts = {name: weight.numel() for name, weight in weights.items()}
        self.weight_sizes: dict[str, float] = {
            name: weight.itemsize for name, weight in weights.items()
        }
        del weights
        self.stepper = self._find_stepper()
        self._facts: dict[str, Any] = {"loop": "static" if self.stepper else "generate"}
        self._facts["activations"] = decoding.loads
        if decoding.loads == "fp32":
            on_gpu = self._device.type == "cuda"
            able = on_gpu and torch.cuda.is_tf32_supported()
            self._facts["tf32"] = able and bool(torch.backends.cuda.matmul.allow_tf32)
        if self.stepper or decoding.convert:
            calibrates = text is not None and not self.inspection.encoder_decoder
            inputs = LayerInputs(model, self._plain_loop, calibration, text) if calibrates else None
            converted = rewrite_layers(
                model, self.inspection, decoding.convert, inputs, merge=bool(self.stepper)
            )
            self.weight_sizes |= converted
        if self.stepper:
            merged = (group for group in self.inspection.groups if len(group) > 1)
            self._facts["merged_layers"] = sum(map(len, merged))
        if decoding.convert:
            if not converted:
                raise Unavailable(
                    "no layer of the model can be converted, so it would run as it is"
                )
            if narrow := [name for name in converted if converted[name] <= 1]:
                share = sum(counts[name] for name in narrow) / sum(counts.values())
                self._facts |= {"quantized_ops": len(narrow), "quantized_share": round(share, 4)}
        if decoding.loop != "generate" and self._device.type == "cpu":
            # While any weight is mapped from the checkpoint, the replaced ones stay mapped too.
            for weight in model.parameters():
                weight.data = weight.data.clone()
        if self.stepper and decoding.compile:
            for block in self.stepper.blocks:
                decoding.compile(block)

    @property
    def ran(self) -> dict[str, Any]:
        return self._facts | dict(self._decoding.ran())

    def loop(self, batch_size: int, lengths: Lengths, buckets: Sequence[int] = ()) -> Loop:
        """Makes a new loop, which invalidates any earlier one.

        Where shapes must be fixed, prompts are padded to the `buckets`, or else to the full length.
        It resets the memory peaks, so that converting and compiling do not count.
        """
        if self.stepper is None:
            forget_peaks(self._device)
            return GenerateLoop(self.model, lengths.beams)
        is_fixed = self._decoding.compile or self._decoding.replay
        widths = buckets or [lengths.prompt_tokens]
        loop = StaticLoop(self.stepper, batch_size, lengths, widths if is_fixed else ())
        loop.warm_up()
        forget_peaks(self._device)
        if self._decoding.replay:
            loop.replay_with(self._decoding.replay)
        return loop

    def free_cache(self) -> None:
        """Shrinks whatever cache calibration has left in the model to a single token."""
        self._plain_loop(1, Lengths(prompt_tokens=1, new_tokens=1))

    def _plain_loop(self, batch_size: int, lengths: Lengths) -> Loop:
        if self.stepper is None:
            return GenerateLoop(self.model)
        return StaticLoop(self.stepper, batch_size, lengths)

    def _find_stepper(self) -> Stepper | None:
        try:
            return None if self._decoding.loop == "generate" else stepper_for(self.model)
        except Unavailable:
            if self._decoding.loop == "static":
                raise
            return None


def rewrite_layers(
    model: Any, found: Inspection, convert: Convert | None, inputs: LayerInputs | None, merge: bool
) -> dict[str, float]:
    """Converts linear layers and, with `merge`, makes one product of those with one input.

    Returns the bytes of a weight in each layer that `convert` has replaced.
    """
    head = model.get_output_embeddings()
    converted: dict[str, float] = {}
    for names in found.groups if merge else [[name] for name in found.input_sizes]:
        members = [model.get_submodule(name) for name in names]
        linear = _joined(members)
        layer = Layer(
            linear=linear,
            input_sizes=found.input_sizes[names[0]],
            is_output=members[0] is head,
            inputs=functools.partial(inputs.of, members[0]) if inputs else tuple,
        )
        if (product := convert(layer) if convert else None) is not None:
            converted |= dict.fromkeys(names, getattr(product, "bytes_per_weight", 1))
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
