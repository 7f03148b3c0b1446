"""What every tool is asked to measure, and how each peer is asked."""

import json
from dataclasses import dataclass
from pathlib import Path

from photofinish.system.machine import cpu_flags

BACKENDS = ("eager-fp32", "onnx-fp32", "onnx-int8", "openvino-fp32")
IMAGE = (3, 224, 224)
# The flag that a CPU must have for each of Optimum's INT8 presets, best first.
PRESETS = {"avx512_vnni": "avx512_vnni", "avx512f": "avx512", "avx2": "avx2"}


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """One model, in a folder. It reads texts of so many `tokens`, or else images."""

    model: Path
    tokens: int | None
    backends: tuple[str, ...]
    batch_sizes: tuple[int, ...]
    threads: int
    warmup: int
    iterations: int


@dataclass(frozen=True)
class Command:
    """A peer's arguments, and the backends and batch sizes that it then times, in its order."""

    arguments: list[str]
    cells: list[tuple[str, int]]


def optimum_benchmark(sweep: Sweep, folder: Path, launcher: str = "inline") -> list[Command]:
    """One Hydra sweep, so that with the inline launcher it imports its libraries only once."""
    cells = [(backend, size) for backend in sweep.backends for size in sweep.batch_sizes]
    (folder / "cell").mkdir()
    for index, (backend, size) in enumerate(cells):
        settings = json.dumps(_optimum_cell(sweep, backend, size))
        (folder / "cell" / f"c{index}.yaml").write_text(f"# @package _global_\n{settings}")
    groups = [{"scenario": "inference"}, {"launcher": launcher}, {"backend": "pytorch"}]
    base = {
        "defaults": ["benchmark", *groups, "_self_", {"cell": "c0"}],
        "name": "peers",
        "hydra": {"job": {"chdir": True}},
    }
    (folder / "sweep.yaml").write_text(json.dumps(base))
    names = ",".join(f"c{index}" for index in range(len(cells)))
    arguments = ["--config-dir", ".", "--config-name", "sweep", "--multirun", f"cell={names}"]
    return [Command(arguments, cells)]


def _optimum_cell(sweep: Sweep, backend: str, size: int) -> dict[str, object]:
    if sweep.tokens:
        task, lengths = "text-classification", {"sequence_length": sweep.tokens}
        # Otherwise it makes position ids, which DistilBERT does not take.
        shapes = lengths | {"max_position_embeddings": 0}
    else:
        task, shapes = "image-classification", {"height": IMAGE[1], "width": IMAGE[2]}
        # Optimum's name for the second dimension, whatever it holds.
        lengths = shapes | {"sequence_length": IMAGE[0]}
    onnx = {"export": True, "session_options": {"intra_op_num_threads": sweep.threads}}
    int8 = {
        "auto_quantization": next((v for k, v in PRESETS.items() if k in cpu_flags()), "arm64"),
        "auto_quantization_config": {"is_static": not sweep.tokens, "per_channel": True},
        "auto_calibration": None if sweep.tokens else "minmax",
    }
    open_vino = {
        "export": True,
        "model_kwargs": {"compile": False},
        "reshape": True,
        "reshape_kwargs": lengths | {"batch_size": size},
        "ov_config": {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": sweep.threads,
            "INFERENCE_PRECISION_HINT": "f32",
        },
    }
    runtimes: dict[str, tuple[str, dict]] = {
        "eager-fp32": ("pytorch", {}),
        "onnx-fp32": ("onnxruntime", onnx),
        "onnx-int8": ("onnxruntime", onnx | int8),
        "openvino-fp32": ("openvino", open_vino),
    }
    runtime, options = runtimes[backend]
    model = {"model": str(sweep.model), "library": "transformers", "task": task, "device": "cpu"}
    return {
        "defaults": [{"override /backend": runtime}],
        "backend": model | options,
        "scenario": {
            "warmup_runs": sweep.warmup,
            "iterations": sweep.iterations,
            "duration": 0,
            "input_shapes": shapes | {"batch_size": size},
        },
    }


def onnxruntime_script(sweep: Sweep, folder: Path) -> list[Command]:
    """A command for each precision. The script knows no ResNet, and has no OpenVINO engine."""
    if not sweep.tokens:
        return []
    # It takes only names from its own list, and Transformers looks for a folder of that name first.
    (folder / (name := "distilbert-base-uncased")).symlink_to(sweep.model)
    common = (
        f"--models {name} --model_class AutoModelForSequenceClassification --input_counts 2 "
        f"--optimizer_info by_script --num_threads {sweep.threads} --test_times {sweep.iterations} "
        f"--sequence_lengths {sweep.tokens} --batch_sizes {' '.join(map(str, sweep.batch_sizes))}"
    )
    engines = {"eager-fp32": "torch", "onnx-fp32": "onnxruntime", "onnx-int8": "onnxruntime"}
    commands = []
    for precision in ("fp32", "int8"):
        if backends := [b for b in engines if b in sweep.backends and b.endswith(precision)]:
            own = ["--precision", precision, "--engines", *(engines[each] for each in backends)]
            cells = [(backend, size) for backend in backends for size in sweep.batch_sizes]
            commands.append(Command([*common.split(), *own], cells))
    return commands
