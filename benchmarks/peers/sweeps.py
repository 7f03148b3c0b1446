"""The sweep that every tool measures, and the commands that ask each peer for it."""

import json
from dataclasses import dataclass
from pathlib import Path

from photofinish.system.machine import cpu_flags

BACKENDS = ("eager-fp32", "onnx-fp32", "onnx-int8", "openvino-fp32")
IMAGE = (3, 224, 224)
# This maps CPU flags to Optimum's INT8 presets, with the best preset first.
PRESETS = {"avx512_vnni": "avx512_vnni", "avx512f": "avx512", "avx2": "avx2"}


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The cells of a model in a folder. It reads images, unless `tokens` gives a text length."""

    model: Path
    tokens: int | None
    backends: tuple[str, ...]
    batch_sizes: tuple[int, ...]
    threads: int
    warmup: int
    iterations: int


@dataclass(frozen=True)
class Command:
    """A peer's arguments, with the backends and batch sizes that it times, in their order."""

    arguments: list[str]
    cells: list[tuple[str, int]]


def optimum_benchmark(sweep: Sweep, folder: Path, launcher: str = "inline") -> list[Command]:
    """Build one Hydra sweep, so that the inline launcher imports its libraries only once."""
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
        # Otherwise the tool makes position ids, which DistilBERT does not take.
        shapes = lengths | {"max_position_embeddings": 0}
    else:
        task, shapes = "image-classification", {"height": IMAGE[1], "width": IMAGE[2]}
        # Optimum calls the second dimension `sequence_length`, even for images.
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
    """Build a command for each precision. The script supports neither ResNet nor OpenVINO."""
    if not sweep.tokens:
        return []
    # The script takes only names on its list, but Transformers prefers a folder of that name.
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
