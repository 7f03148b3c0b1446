"""PyTorch's dynamic quantization: INT8 weights, with activations scaled anew in every call."""

from pathlib import Path

import torch
from torch import nn
from torch.ao import quantization
from transformers.pytorch_utils import Conv1D

from photofinish import Backend, Build, Loaded, Target, Unavailable, Variant, register_backend

from ._modules import by_name, is_convolutional, load_module, save_module

SETTINGS = {
    nn.Linear: quantization.per_channel_dynamic_qconfig,
    nn.LSTM: quantization.default_dynamic_qconfig,
    nn.GRU: quantization.default_dynamic_qconfig,
}


def has_much_to_convert(module: nn.Module) -> bool:
    convertible = _weights(module, (*SETTINGS, Conv1D))
    return 2 * convertible > _weights(module) and not is_convolutional(module)


VARIANTS = (
    Variant(
        name="dynamic-int8",
        precision="int8",
        devices=("cpu",),
        default_on=("cpu",),
        suits=has_much_to_convert,
    ),
)


def build(build: Build, target: Target) -> Path:
    def make(folder: Path) -> None:
        module = build.module()
        _replace_conv1d(module)
        for name, model in module.named_children():
            # Its input comes by name, and the quantized layer has another name for it.
            if isinstance(model, nn.Linear):
                module.set_submodule(name, nn.Sequential(model))
        weights = _weights(module)
        quantization.quantize_dynamic(module, SETTINGS, inplace=True)
        converted = [each for each in module.modules() if each._get_name().startswith("DynamicQ")]
        if not converted:
            raise Unavailable("the model has no linear or recurrent layer, so all would stay FP32")
        facts = {
            "quantization": "dynamic",
            "quantized_ops": len(converted),
            "quantized_share": round(1 - _weights(module) / weights, 4),
            "engine": torch.backends.quantized.engine,
        }
        save_module(folder, module, facts)

    return build.cached("dynamic-int8", make)


def load(artifact: Path, target: Target) -> Loaded:
    module, facts = load_module(artifact, target)
    return Loaded(function=by_name(module.forward, target), ran=facts)


def _weights(module: nn.Module, kinds: tuple[type, ...] = (nn.Module,)) -> int:
    """Floating-point weights that are multiplied; embedding tables are only looked up."""
    return sum(
        weight.numel()
        for layer in module.modules()
        if isinstance(layer, kinds) and not isinstance(layer, nn.Embedding)
        for weight in layer.parameters(recurse=False)
        if weight.dim() > 1
    )


def _replace_conv1d(module: nn.Module) -> None:
    """GPT-2's `Conv1D` is a linear layer with transposed weights, which PyTorch passes over."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(len(layer.weight), len(layer.bias), device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
            module.set_submodule(name, linear)


register_backend(Backend(variants=VARIANTS, build=build, load=load))
