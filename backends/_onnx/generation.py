"""ONNX Runtime as an engine for language models, on the graphs of GenAI's model builder."""

import importlib.util
import json
import runpy
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from photofinish import Engine, EngineBuild, EngineTarget, Session, Unavailable, Variant
from photofinish.system.packages import install_engine

from .._common.artifacts import read_facts, write_facts
from .._common.loaders import copy_files, source_of
from . import decoder_session
from .graphs import DATA_FILE, MODEL_FILE
from .sessions import PROVIDERS, open_session, why_no_provider

# The builder also knows multimodal and recurrent models, whose graphs take further inputs. It fails
# on Gemma 3's settings as Transformers 5 saves them, and its OLMo fails the output check.
FAMILIES = (
    *("Ernie4_5", "Gemma", "Gemma2", "Granite", "Llama", "Mistral"),
    *("Phi", "Phi3", "Qwen2", "Qwen3", "SmolLM3"),
)
OPTIONS = ("hf_token=false", "prune_lm_head=true", "windowed_kv_cache=false")


def unavailable(variant: Variant, device: str) -> str | None:
    if importlib.util.find_spec("onnxruntime_genai") is None:
        return f"ONNX Runtime GenAI's model builder is not installed; {install_engine('genai')}"
    if (variant.precision, device) in (("fp32", "cuda"), ("fp16", "cpu")):
        other = "onnx-fp16" if device == "cuda" else "onnx-fp32"
        return (
            f"ONNX Runtime has no {variant.precision.upper()} attention on a shared cache for "
            f"{device}; use {other}"
        )
    return why_no_provider(device)


def unsupported(architecture: str) -> str | None:
    if architecture.removesuffix("ForCausalLM") in FAMILIES:
        return None
    return f"the ONNX Runtime engine has no {architecture}; it has {', '.join(FAMILIES)}"


def build(build: EngineBuild, target: EngineTarget) -> Path:
    precision, device = target.variant.precision, target.device.type

    def make(folder: Path) -> None:
        built, source = folder / "built", build.checkpoint()
        config = _with_windows(json.loads((source / "config.json").read_bytes()))
        (source / "config.json").write_text(json.dumps(config))
        options = [*OPTIONS, *([_four_bit_method(config)] if precision == "int4" else [])]
        places = ["-i", str(source), "-o", str(built), "-c", str(built / "cache")]
        _run_builder([*places, "-p", precision, "-e", device, "--extra_options", *options])
        for name in (MODEL_FILE, DATA_FILE):
            (built / name).rename(folder / name)
        decoder = json.loads((built / "genai_config.json").read_bytes())["model"]["decoder"]
        shutil.rmtree(built)
        write_facts(folder, _facts(folder / MODEL_FILE) | {"head_size": decoder["head_size"]})

    return build.cached("onnx-decoder", make, precision=precision, on=device)


def _with_windows(config: dict[str, Any]) -> dict[str, Any]:
    """Names each layer's kind of attention. Without that, the builder drops a sliding window."""
    if not config.get("sliding_window") or config.get("layer_types"):
        return config
    return config | {"layer_types": ["sliding_attention"] * config["num_hidden_layers"]}


def _four_bit_method(config: dict[str, Any]) -> str:
    """Searches the scales, and keeps 8 bits in the output layer, which both lose much less.

    The builder's search fails on a layer with an odd number of groups of 32 inputs.
    """
    is_even = not any(config.get(key, 0) % 64 for key in ("hidden_size", "intermediate_size"))
    return f"algo_config={'k_quant' if is_even else 'rtn'}_last"


def _run_builder(arguments: list[str]) -> None:
    """Runs the builder's script, which unlike its package loads no native library."""
    package = importlib.util.find_spec("onnxruntime_genai")
    script = Path(package.origin if package and package.origin else "").with_name("models")
    sys.path.insert(0, str(script))
    sys.argv = ["builder.py", *arguments]
    try:
        runpy.run_path(str(script / "builder.py"), run_name="__main__")
    except NotImplementedError as error:
        raise Unavailable(f"ONNX Runtime's builder cannot take this model: {error}") from error


def _facts(model: Path) -> dict[str, object]:
    nodes = onnx.load(model, load_external_data=False).graph.node
    if not any(node.op_type == "GroupQueryAttention" for node in nodes):
        raise Unavailable("ONNX Runtime's builder gives this model no attention on a shared cache")
    sizes = [
        {each.name: each.i for each in node.attribute}
        for node in nodes
        if node.op_type == "MatMulNBits"
    ]
    products = Counter(f"int{each['bits']}" for each in sizes)
    products["float"] = sum(node.op_type == "MatMul" for node in nodes)
    groups = {"group_size": sizes[0]["block_size"]} if sizes else {}
    return {"products": +products, "quantized_ops": len(sizes), **groups}


def load(artifact: Path, target: EngineTarget) -> Session:
    options = ort.SessionOptions()
    options.intra_op_num_threads = target.threads
    session = decoder_session.DecoderSession(
        open_session(artifact / MODEL_FILE, target, options),
        read_facts(artifact)["head_size"],
        target.device.type,
        target.device.index or 0,
    )
    session.ran |= read_facts(artifact) | {"threads": target.threads}
    return session


def export(artifact: Path, target: EngineTarget, folder: Path) -> str:
    copy_files(artifact, folder, MODEL_FILE, DATA_FILE)
    device = target.device.type
    libraries = "\n    ort.preload_dlls()" if device == "cuda" else ""
    return f"""{source_of(decoder_session)}

def load(threads):{libraries}
    options, provider = ort.SessionOptions(), "{PROVIDERS[device]}"
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(HERE / "{MODEL_FILE}", options, providers=[provider])
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"ONNX Runtime cannot start its {{provider}}")
    return DecoderSession(session, {read_facts(artifact)["head_size"]}, "{device}")
"""


ENGINE = Engine(
    build=build, load=load, unavailable=unavailable, unsupported=unsupported, export=export
)
