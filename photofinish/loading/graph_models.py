"""Models that come as a graph and not as layers: ONNX, TorchScript and exported programs."""

import copyreg
import functools
import io
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from photofinish.errors import InputError
from photofinish.loading.onnx_interface import Interface, load_graph
from photofinish.storage.cache import digest, digest_files


class OnnxFile(nn.Module):
    """A module that runs an unchanged ONNX file on the CPU.

    Backends that take ONNX start from `copy_to`.
    """

    def __init__(
        self,
        path: Path,
        data_files: Sequence[str],
        operators: Sequence[str],
        interface: Interface,
        classes: Sequence[object],
    ) -> None:
        super().__init__()
        self.path, self.data_files, self.operators = path, list(data_files), list(operators)
        self.interface, self.classes = interface, list(classes)
        self.output_names = list(interface.outputs)
        self.digest = digest_files([path, *(path.parent / name for name in data_files)])
        if interface.constants:
            values = {name: array.item() for name, array in interface.constants.items()}
            self.digest = digest(self.digest, values)

    def copy_to(self, file: Path) -> None:
        """Write a graph that takes and returns the same tensors as `forward`."""
        model = load_graph(self.path)
        self.interface.apply_to(model)
        ir.save(model, file)
        for name in self.data_files:
            (file.parent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path.parent / name, file.parent / name)

    def forward(self, /, **inputs: torch.Tensor) -> list[torch.Tensor]:
        arrays = self.interface.to_file_inputs({k: each.numpy() for k, each in inputs.items()})
        outputs = _session(self.path, self.digest).run(self.output_names, arrays)
        return [
            torch.from_numpy(self.interface.from_file_output(name, output, self.classes))
            for name, output in zip(self.output_names, outputs, strict=True)
        ]


@functools.lru_cache(maxsize=1)
def _session(path: Path, contents: str) -> Any:
    """Open a session, and cache it outside the module, which must stay picklable.

    `contents` is the file's digest, and only serves as part of the cache key.
    """
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def holds_torchscript(module: nn.Module) -> bool:
    return any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())


def saved_in_training(module: nn.Module) -> bool:
    """Return whether a graph has dropout or batch statistics built in, which `eval` cannot undo."""
    flags: list[object] = []
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward"):
        graph = module.inlined_graph
        for kind, flag in (("aten::dropout", "train"), ("aten::batch_norm", "training")):
            nodes = (node for node in graph.nodes() if node.kind() == kind)
            flags += [node.namedInput(flag).toIValue() for node in nodes]
    elif isinstance(module, torch.fx.GraphModule):
        for node in (
            n for n in module.graph.nodes if re.search("dropout|batch_norm", str(n.target))
        ):
            schema = getattr(node.target, "_schema", None)
            given = (
                dict(zip((a.name for a in schema.arguments), node.args, strict=False))
                if schema
                else {}
            )
            tracked = given.get("running_mean", True) is not None and given.get("p") != 0
            flags += [tracked and given.get("train", given.get("training"))]
    else:
        flags = [saved_in_training(child) for child in module.children()]
    return any(flag is True for flag in flags)


def graph_operators(module: nn.Module) -> list[str]:
    """List the operators of all graphs that the module holds, in lower case."""
    if isinstance(module, OnnxFile):
        return [name.lower() for name in module.operators]
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward"):
        return re.findall(r"= (?:aten::)?([\w:]+)\(", str(module.inlined_graph))
    if isinstance(module, torch.fx.GraphModule):
        targets = (str(node.target) for node in module.graph.nodes)
        return [name.split(".")[1] for name in targets if name.startswith("aten.")]
    return [name for child in module.children() for name in graph_operators(child)]


def _load_script(content: torch.Tensor) -> torch.jit.ScriptModule:
    return torch.jit.load(io.BytesIO(content.cpu().numpy().data), map_location=content.device)


def _reduce_script(module: torch.jit.ScriptModule) -> tuple[Any, ...]:
    """Pickle TorchScript as a tensor, so that `torch.load` also moves its constants to a device."""
    torch.jit.save(module, buffer := io.BytesIO())
    return _load_script, (torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8),)


for kind in (torch.jit.RecursiveScriptModule, torch.jit.TopLevelTracedModule):
    copyreg.pickle(kind, _reduce_script)


def check_has_layers(name: str, module: nn.Module) -> None:
    if isinstance(module, OnnxFile):
        raise InputError(f"{name} is an ONNX file, which has no module; give the PyTorch model")
