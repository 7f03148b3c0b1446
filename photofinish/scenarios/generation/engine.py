"""A language model made ready to generate as one variant does."""

from collections.abc import Sequence
from typing import Any

import torch

from photofinish.errors import Unavailable
from photofinish.interfaces import Decoding
from photofinish.measure.memory import forget_peaks
from photofinish.scenarios.generation.inspection import survey
from photofinish.scenarios.generation.layers import rewrite
from photofinish.scenarios.generation.loops import Generate, Loop
from photofinish.scenarios.generation.specs import Lengths
from photofinish.scenarios.generation.static_loop import StaticLoop, Stepper, stepper_for


class Engine:
    """It changes the model in place. `weight_sizes` has the bytes of a weight, by layer."""

    def __init__(self, model: Any, decoding: Decoding, calibration: Sequence[int]) -> None:
        self._model, self._decoding, self._device = model, decoding, model.device
        self.survey = survey(model, calibration)
        weights = {name: model.get_submodule(name).weight for name in self.survey.input_sizes}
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
            converted = rewrite(model, self.survey, decoding.convert, merge=bool(self._stepper))
            self.weight_sizes |= dict.fromkeys(converted, 1)
        if self._stepper:
            merged = (group for group in self.survey.groups if len(group) > 1)
            self._facts["merged_layers"] = sum(map(len, merged))
        if decoding.convert:
            if not converted:
                raise Unavailable("no layer of the model can be converted, so none would be 8-bit")
            share = sum(counts[name] for name in converted) / sum(counts.values())
            self._facts |= {"quantized_ops": len(converted), "quantized_share": round(share, 4)}
        if decoding.loop != "generate" and self._device.type == "cpu":
            # While one weight is mapped from the checkpoint, so are those that were replaced.
            for weight in model.parameters():
                weight.data = weight.data.clone()
        if self._stepper and decoding.compile:
            for block in self._stepper.blocks:
                decoding.compile(block)

    @property
    def ran(self) -> dict[str, Any]:
        return self._facts | dict(self._decoding.ran())

    def loop(self, batch_size: int, lengths: Lengths) -> Loop:
        """Any earlier loop is void. The memory of converting and compiling is not counted."""
        if self._stepper is None:
            forget_peaks(self._device)
            return Generate(self._model, lengths.beams)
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
