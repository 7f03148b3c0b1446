"""PyTorch's dynamic quantization: INT8 weights, with activations scaled anew in every call."""

from pathlib import Path

import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import dynamic

from photofinish import (
    Backend,
    Build,
    Decoding,
    Loaded,
    Target,
    Unavailable,
    Variant,
    register_backend,
)
from photofinish.loading.modules import conv1d_class, replace_conv1d

from ._common.loaders import CALL_MODULE, any_batch, module_loader
from ._quant.dynamic_linear import DynamicLinear
from ._torch.modules import by_name, is_mostly, load_module, multiplied_weights, save_module

SETTINGS = {
    nn.Linear: quantization.per_channel_dynamic_qconfig,
    nn.LSTM: quantization.default_dynamic_qconfig,
    nn.GRU: quantization.default_dynamic_qconfig,
}


class _Linear(dynamic.Linear):
    """PyTorch's dynamic linear layer, with its argument named `input` as in `nn.Linear`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input)


def has_much_to_convert(module: nn.Module) -> bool:
    return is_mostly(module, (*SETTINGS, *conv1d_class()))


VARIANTS = (
    Variant(
        name="dynamic-int8",
        precision="int8",
        devices=("cpu",),
        default_on=("cpu",),
        generates_on=("cpu",),
        suits=has_much_to_convert,
        shapes="free",
    ),
)


def unavailable(variant: Variant, device: str) -> str | None:
    """Refuse a PyTorch without quantized tensors, which are deprecated but hold these weights.

    PyTorch's kernels for plain INT8 tensors are several times slower on a single row.
    """
    if not hasattr(torch, "quantize_per_channel"):
        return f"PyTorch {torch.__version__} has no quantized tensors; use onnx-int8"
    return None


def build(build: Build, target: Target) -> Path:
    def make(folder: Path) -> None:
        module = build.module()
        replace_conv1d(module)
        _unfuse_encoders(module)
        weights = multiplied_weights(module)
        quantization.quantize_dynamic(module, SETTINGS, inplace=True)
        converted = [each for each in module.modules() if each._get_name().startswith("DynamicQ")]
        if not converted:
            raise Unavailable(
                "the model has no nn.Linear or recurrent layer, so all would stay FP32"
            )
        for layer in (each for each in converted if isinstance(each, dynamic.Linear)):
            layer.__class__ = _Linear
        facts = {
            "quantization": "dynamic",
            "quantized_ops": len(converted),
            "quantized_share": round(1 - multiplied_weights(module) / weights, 4),
            "engine": torch.backends.quantized.engine,
        }
        save_module(folder, module, facts)

    return build.cached("dynamic-int8", make)


def _unfuse_encoders(module: nn.Module) -> None:
    """Turn off PyTorch's fused encoder, which reads weights that INT8 layers do not expose.

    These flags are stored with the module, and leave attention its own fused kernel.
    """
    for each in module.modules():
        if isinstance(each, nn.TransformerEncoder):
            each.use_nested_tensor = False
        elif isinstance(each, nn.TransformerEncoderLayer):
            each.activation_relu_or_gelu = 0


def load(artifact: Path, target: Target) -> Loaded:
    module, facts = load_module(artifact, target)
    return Loaded(function=by_name(module.forward, target), ran=facts | {"fuses": False})


def export(artifact: Path, target: Target, folder: Path) -> str:
    return any_batch(target) + module_loader(artifact, target, folder, CALL_MODULE)


def decoding(variant: Variant, device: torch.device) -> Decoding:
    facts = {"quantization": "dynamic", "engine": torch.backends.quantized.engine}
    return Decoding(loads="fp32", loop="either", convert=DynamicLinear, ran=lambda: facts)


register_backend(
    Backend(
        variants=VARIANTS,
        build=build,
        load=load,
        unavailable=unavailable,
        export=export,
        decoding=decoding,
        parallel_builds=True,
        runs_python=True,
    )
)
