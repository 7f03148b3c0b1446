"""Linear layers on PyTorch's INT8 and FP8 matrix products, written for the compiler to fuse.

torchao has 8-bit layers too. We do not depend on it: once it is installed, preloading Transformers
touches CUDA, which spoils the fork server's workers. These layers also take their ranges from the
calibration that all backends share, and merge the layers that read one input, such as Q, K and V,
into one product. The compiler fuses their scaling into the norm or activation before each product.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from photofinish import Build, Target
from photofinish.loading.libraries import imported_class
from photofinish.loading.modules import replace_conv1d

from .._common.artifacts import read_facts
from .._torch.modules import build_tuned, load_module, multiplied_weights, save_module
from .layer_calibration import MAX_MAGNITUDE, calibrate, to_8_bits, weight_scale

# The FP8 product takes only widths that are multiples of this, and the INT8 product needs more rows
# than this.
ALIGNMENT = 16


def build_scaled(build: Build, target: Target) -> Path:
    """Build the 8-bit module.

    It is calibrated in FP32, and whatever is not 8-bit then becomes FP16.
    """
    source, precision = build_tuned(build, target, torch.float32), target.variant.precision

    def make(folder: Path) -> None:
        tuned, _ = load_module(source, target)
        avoid_fused_encoder()
        replace_conv1d(tuned)
        groups, facts = calibrate(build, tuned, precision, _fits)
        weights = multiplied_weights(tuned)
        members = [[tuned.get_submodule(name) for name in group.layers] for group in groups]
        products = [
            Product(layers, group.limit, precision)
            for layers, group in zip(members, groups, strict=True)
        ]
        tuned.dtype = torch.float16
        tuned.half()
        parts = {
            layer: Part(product, index)
            for layers, product in zip(members, products, strict=True)
            for index, layer in enumerate(layers)
        }
        gelus = (nn.GELU, *imported_class("transformers.activations", "GELUActivation"))
        activations = [each for each in tuned.modules() if type(each) in gelus]
        swaps = parts | dict.fromkeys(activations, TanhGelu())
        for name, layer in list(tuned.named_modules(remove_duplicate=False)):
            if layer in swaps:
                tuned.set_submodule(name, swaps[layer])
        try:
            tuned(*target.example.values())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            # The model may `view` a layer's output in a way that a slice does not allow.
            for part in parts.values():
                part.copies = True
        facts |= {
            "quantized_ops": len(products),
            "merged_layers": sum(len(layers) for layers in members if len(layers) > 1),
            "quantized_share": round(sum(each.weight.numel() for each in products) / weights, 4),
            "tanh_gelus": len(activations),
        }
        save_module(folder, tuned, read_facts(source) | facts)

    key = {"of": source.name, "calibration": build.calibration_id, "precision": precision}
    key["limit"] = str(build.max_calibration_error)
    return build.cached("scaled", make, several=target.batch_size > 1, **key)


def avoid_fused_encoder() -> None:
    """Turn off PyTorch's fused encoder, which reads its layers' weights instead of calling them."""
    torch.backends.mha.set_fastpath_enabled(False)


def _fits(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not any(size % ALIGNMENT for size in layer.weight.shape)


class Product(nn.Module):
    """One 8-bit product for all the layers that read one input."""

    weight: torch.Tensor
    bias: torch.Tensor
    input_factor: torch.Tensor
    output_scale: torch.Tensor
    one: torch.Tensor

    def __init__(self, layers: Sequence[Any], limit: float, precision: str) -> None:
        super().__init__()
        self.precision = precision
        self.widths = [layer.out_features for layer in layers]
        weight = torch.cat([layer.weight for layer in layers])
        scale, factor = weight_scale(weight, precision), MAX_MAGNITUDE[precision] / limit
        biases = [each.weight[:, 0] * 0 if each.bias is None else each.bias for each in layers]
        self.register_buffer("weight", to_8_bits(weight / scale, precision))
        self.register_buffer("bias", torch.cat(biases).half())
        # With fewer dimensions, this factor would be compiled into the kernel, and each layer would
        # need its own.
        self.register_buffer("input_factor", weight.new_full((1, 1), factor))
        self.register_buffer("output_scale", scale.squeeze() / factor)
        self.register_buffer("one", weight.new_ones(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = to_8_bits(x.reshape(-1, x.shape[-1]) * self.input_factor, self.precision)
        product = self._fp8 if self.precision == "fp8" else self._int8
        return product(rows.contiguous()).view(*x.shape[:-1], -1)

    def _fp8(self, rows: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(
            rows,
            self.weight.T,
            self.one,
            self.output_scale,
            bias=self.bias,
            out_dtype=torch.float16,
            use_fast_accum=True,
        )

    def _int8(self, rows: torch.Tensor) -> torch.Tensor:
        count = len(rows)
        if count <= ALIGNMENT:
            rows = nn.functional.pad(rows, (0, 0, 0, 2 * ALIGNMENT - count))
        return (torch._int_mm(rows, self.weight.T)[:count] * self.output_scale + self.bias).half()


class Part(nn.Module):
    """One layer's slice of a `Product`.

    The compiler computes the product once for all its parts.
    """

    def __init__(self, product: Product, index: int) -> None:
        super().__init__()
        self.product = product
        self.copies = False
        self.start = sum(product.widths[:index])
        self.stop = self.start + product.widths[index]
        # Some models ask a layer's weight which type their activations should have.
        self.register_buffer("weight", product.bias.new_empty(0))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        share = self.product(input)[..., self.start : self.stop]
        return share.contiguous() if self.copies else share


class TanhGelu(nn.Module):
    """The tanh approximation of GELU, which is cheaper than the error function.

    It is within 0.0005 of GELU, far below the error of 8-bit rounding.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input.float()
        return (x * torch.sigmoid(x * (1.5957691 + 0.0713548 * x * x))).to(input.dtype)
