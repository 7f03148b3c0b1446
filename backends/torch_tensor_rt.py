"""Torch-TensorRT, from an exported program or from TorchScript, in a CUDA graph where one can be.

Both front ends ignore `enabled_precisions`, so FP16 is a model cast to FP16, and INT8 one that
ModelOpt has given quantize operators. Both results are stored as TorchScript.
"""

import contextlib
import importlib.util
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from photofinish import Backend, Build, Loaded, Target, Unavailable, Variant, register_backend
from photofinish.errors import one_line
from photofinish.interfaces import Inputs
from photofinish.loading.modules import replace_conv1d
from photofinish.storage import cache
from photofinish.system.packages import install_extra, unmet_requirement

from ._common.artifacts import read_facts, write_facts
from ._common.cuda import buffers_like, capture, has_tf32
from ._common.loaders import CAPTURE, copy_files, torch_loader
from ._quant.layer_calibration import calibrate
from ._torch.modules import multiplied_weights
from .tensor_rt import GPU, timing_cache

JIT = {"front_end": "torchscript"}
VARIANTS = (
    Variant(name="torchtrt-fp32", precision="fp32", devices=GPU),
    Variant(name="torchtrt-fp16", precision="fp16", devices=GPU),
    Variant(name="torchtrt-int8", precision="int8", devices=GPU, calibrates=lambda _: True),
    Variant(name="torchtrt-jit-fp32", precision="fp32", devices=GPU, options=JIT),
    Variant(name="torchtrt-jit-fp16", precision="fp16", devices=GPU, options=JIT),
)
MODEL_FILE = "model.pt"
ENGINE, QUANTIZE = "tensorrt::execute_engine", "tensorrt::quantize_op"
# The tracer adds these operators to pass sizes around. They compute nothing.
SIZE_OPERATORS = ("aten::size", "aten::Int", "aten::__getitem__")
# The host must read a value to go on from these operators, so no CUDA graph can hold them.
NEEDS_HOST = re.compile(
    r"nonzero|argwhere|masked_select|unique|bincount|nms|\bitem\b|_local_scalar_dense"
    r"|\bcond\b|while_loop|prim::If|prim::Loop"
)


def unavailable(variant: Variant, device: str) -> str | None:
    cure = install_extra("tensorrt")
    if importlib.util.find_spec("torch_tensorrt") is None:
        return f"Torch-TensorRT is not installed; {cure}"
    if variant.precision == "int8" and importlib.util.find_spec("modelopt") is None:
        return f"INT8 in Torch-TensorRT needs nvidia-modelopt; {cure}"
    if unmet := unmet_requirement("torch-tensorrt"):
        return f"{unmet}; {cure}"
    return None


def build(build: Build, target: Target) -> Path:
    def make(folder: Path) -> None:
        tensors = tuple(buffers_like(target.example, _dtype(target)).values())
        module, facts = prepared_module(build, target)
        front_end = _from_torchscript if target.variant.options == JIT else _from_program
        compiled, operators, captures = front_end(module, tensors, target)
        facts |= partition_facts(compiled, operators) | {"cuda_graph": captures}
        torch.jit.save(compiled, folder / MODEL_FILE)
        # `disable_tf32` is left off, so TensorRT may use TF32 for whatever is FP32.
        tf32 = target.variant.precision == "fp32" and has_tf32(target.device)
        write_facts(folder, facts | {"tf32": tf32})

    calibration = target.variant.calibrates and (build.calibration_id, build.max_calibration_error)
    key = {"on": target.device, "at": target.batch_size, "calibration": calibration}
    return build.cached(target.variant.name, make, **key)


def prepared_module(build: Build, target: Target) -> tuple[nn.Module, dict[str, Any]]:
    """Return the module at the row's precision, with its facts.

    It is not tuned, since TensorRT folds batch norm and chooses layouts by itself.
    """
    module = build.module().to(target.device)
    facts = _quantize(build, module) if target.variant.precision == "int8" else {}
    return module.to(_dtype(target)), facts


def _quantize(build: Build, module: nn.Module) -> dict[str, Any]:
    """Have ModelOpt insert quantizers, at the layers and ranges that our calibration chose."""
    import modelopt.torch.quantization as modelopt

    replace_conv1d(module)
    weights = multiplied_weights(module)
    groups, facts = calibrate(
        build, module, "int8", lambda each: type(each) in (nn.Linear, nn.Conv2d)
    )
    limits = {name: group.limit for group in groups for name in group.layers}
    rules: list[dict[str, Any]] = [{"quantizer_name": "*", "enable": False}]
    for name in limits:
        for kind, axis in (("weight", 0), ("input", None)):
            settings = {"num_bits": 8, "axis": axis}
            rules.append({"quantizer_name": f"{name}.{kind}_quantizer", "cfg": settings})
    modelopt.quantize(module, {"quant_cfg": rules, "algorithm": None})
    layers: dict[str, Any] = {name: module.get_submodule(name) for name in limits}
    for name, layer in layers.items():
        others = list(range(1, layer.weight.dim()))
        layer.weight_quantizer.amax = layer.weight.abs().amax(others, keepdim=True).clamp(min=1e-4)
        layer.input_quantizer.amax = layer.weight.new_tensor(limits[name])
    share = sum(layer.weight.numel() for layer in layers.values()) / weights
    return facts | {"quantized_ops": len(layers), "quantized_share": round(share, 4)}


def exported(module: nn.Module, tensors: Sequence[torch.Tensor], precision: str) -> Any:
    if precision != "int8":
        return torch.export.export(module, tuple(tensors), strict=False)
    from modelopt.torch.quantization.utils import export_torch_mode

    with export_torch_mode():
        return torch.export.export(module, tuple(tensors), strict=False)


def _from_program(
    module: nn.Module, tensors: Sequence[torch.Tensor], target: Target
) -> tuple[Any, int, bool]:
    program = exported(module, tensors, target.variant.precision)
    operators = sum(node.op == "call_function" for node in program.graph.nodes)
    captures = program_can_be_captured(program)
    with working_copy(timing_cache("torch-tensorrt", target)) as timings:
        compiled = _torch_tensorrt().dynamo.compile(
            program,
            arg_inputs=list(tensors),
            device=target.device,
            min_block_size=1,
            truncate_double=True,
            timing_cache_path=str(timings),
        )
    return torch.jit.trace(compiled, tuple(tensors), check_trace=False), operators, captures


@contextlib.contextmanager
def working_copy(file: Path) -> Iterator[Path]:
    """Yield a copy that replaces the file if the block succeeds.

    Torch-TensorRT writes its timing cache in place and loads it unchecked, so a build that was
    killed while writing would break every later one.
    """
    copy = file.with_suffix(".partial")
    with cache.lock(file.name):
        copy.unlink(missing_ok=True)
        if file.exists():
            shutil.copyfile(file, copy)
        yield copy
        if copy.exists():
            copy.replace(file)


def program_can_be_captured(program: Any) -> bool:
    """Return whether a CUDA graph can hold an exported program.

    The inputs have fixed shapes, so any size with a range is one that depends on values.
    """
    calls = (str(node.target) for node in program.graph.nodes if node.op == "call_function")
    return not program.range_constraints and not any(map(NEEDS_HOST.search, calls))


def trace_can_be_captured(traced: Any) -> bool:
    graph = traced.inlined_graph
    for node in graph.nodes():
        inputs = list(node.inputs())
        if NEEDS_HOST.search(node.kind()) or (node.kind() == "aten::where" and len(inputs) == 1):
            return False
        if node.kind() in ("aten::index", "aten::index_put_"):
            kinds = (each.type() for each in inputs[1].node().inputs())
            if any(isinstance(k, torch.TensorType) and k.dtype() == torch.bool for k in kinds):
                return False
    return True


def _from_torchscript(
    module: nn.Module, tensors: Sequence[torch.Tensor], target: Target
) -> tuple[Any, int, bool]:
    traced = torch.jit.trace(module, tuple(tensors), check_trace=False)
    operators, captures = len(_operators(traced)), trace_can_be_captured(traced)
    compiled = _torch_tensorrt().ts.compile(
        traced,
        inputs=list(tensors),
        device=_torch_tensorrt().Device(gpu_id=target.device.index),
        enabled_precisions={_dtype(target)},
        truncate_long_and_double=True,
        min_block_size=1,
    )
    return compiled, operators, captures


def partition_facts(compiled: Any, operators: int) -> dict[str, Any]:
    """Count what runs in TensorRT and in PyTorch, and refuse a model that was not converted.

    If Torch-TensorRT can convert nothing, it returns the PyTorch model with only a warning.
    """
    kinds = _operators(compiled)
    if ENGINE not in kinds:
        raise Unavailable("Torch-TensorRT converted none of this model, so PyTorch would run it")
    if QUANTIZE in kinds:
        raise Unavailable("Torch-TensorRT left quantization to PyTorch, which only simulates INT8")
    left = len(kinds) - kinds.count(ENGINE)
    return {
        "engines": kinds.count(ENGINE),
        "pytorch_ops": left,
        "pytorch_share": round(left / max(operators, left, 1), 4),
    }


def _operators(module: Any) -> list[str]:
    kinds = (node.kind() for node in module.inlined_graph.nodes())
    return [kind for kind in kinds if not kind.startswith("prim::") and kind not in SIZE_OPERATORS]


def load(artifact: Path, target: Target) -> Loaded:
    _torch_tensorrt()
    facts = read_facts(artifact)
    module = torch.jit.load(artifact / MODEL_FILE)
    function = as_function(module, target.example, _dtype(target), facts["cuda_graph"])
    return Loaded(function=function, ran=facts)


def as_function(
    module: Any, example: Inputs, dtype: torch.dtype, graphed: bool
) -> Callable[[Inputs], Sequence[torch.Tensor]]:
    """Wrap the compiled module so that it takes FP32 inputs by name."""

    def forward(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        outputs = module(*tensors)
        return [outputs] if isinstance(outputs, torch.Tensor) else outputs

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    if graphed:
        return capture(forward, buffers_like(example, dtype))
    names = list(example)
    return lambda inputs: forward(*[cast(inputs[name]) for name in names])


def _dtype(target: Target) -> torch.dtype:
    return torch.float32 if target.variant.precision == "fp32" else torch.float16


def _torch_tensorrt() -> Any:
    """Import Torch-TensorRT, which starts CUDA and registers the operator that runs its engines."""
    try:
        import torch_tensorrt
    except Exception as error:
        cure = install_extra("tensorrt")
        raise Unavailable(f"Torch-TensorRT does not load ({one_line(error)}); {cure}") from error
    return torch_tensorrt


def export_source(artifact: Path, target: Target, folder: Path) -> str:
    copy_files(artifact, folder, MODEL_FILE)
    body = f"""
        module = torch.jit.load(HERE / "{MODEL_FILE}")
        return as_function(module, tensors, {_dtype(target)}, {read_facts(artifact)["cuda_graph"]})
    """
    helpers = (as_function, buffers_like, *CAPTURE)
    return "import torch_tensorrt\n" + torch_loader(target, body, *helpers)


register_backend(
    Backend(
        variants=VARIANTS,
        build=build,
        load=load,
        unavailable=unavailable,
        export=export_source,
    )
)
