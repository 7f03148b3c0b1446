"""llama.cpp on the CPU, from a checkpoint or from the user's own GGUF file."""

import importlib.util
import re
from pathlib import Path

from photofinish import (
    Backend,
    Engine,
    EngineBuild,
    EngineTarget,
    InputError,
    Session,
    Unavailable,
    Variant,
    register_backend,
)
from photofinish.interfaces import Precision
from photofinish.system.machine import cpu_flags
from photofinish.system.packages import install_engine

from ._common.artifacts import read_facts, write_facts
from ._common.loaders import copy_files, source_of
from ._llamacpp import converter

CPU = ("cpu",)
VARIANTS = (
    Variant(
        name="llamacpp-q8",
        precision="int8",
        devices=CPU,
        generates_on=CPU,
        only_generates=True,
        options={"kind": "Q8_0"},
    ),
    Variant(
        name="llamacpp-q4",
        precision="int4",
        devices=CPU,
        only_generates=True,
        options={"kind": "Q4_K_M"},
    ),
)
MODEL_FILE = "model.gguf"
# A build that lacks one of these is much slower on a CPU that has the flag.
FAST_INSTRUCTIONS = {"avx2": "AVX2", "avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI"}
FAST_INSTRUCTIONS |= {"amx_int8": "AMX_INT8", "asimddp": "DOTPROD"}
# The cache is in FP16 whatever the weights are. Any other file has fewer than 8 bits.
PRECISIONS: dict[str, Precision] = {"BF16": "bf16", "F16": "fp16", "F32": "fp16", "Q8": "int8"}


def unavailable(variant: Variant, device: str) -> str | None:
    if importlib.util.find_spec("llama_cpp") is None:
        return f"llama.cpp is not installed; {install_engine('llamacpp')}"
    if "kind" in variant.options and not converter.is_installed():
        return f"llama.cpp's converter is not installed; {install_engine('llamacpp')}"
    return None


def unsupported(architecture: str) -> str | None:
    if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return f"the llama.cpp engine runs causal text models, and this is a {architecture}"
    if converter.is_installed() and not converter.knows(architecture):
        return f"llama.cpp has no {architecture}"
    return None


def instruction_sets() -> list[str]:
    import llama_cpp

    return re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())


def lacking_instructions(built: list[str], flags: list[str]) -> list[str]:
    return [name for flag, name in FAST_INSTRUCTIONS.items() if flag in flags and name not in built]


def build(build: EngineBuild, target: EngineTarget) -> Path:
    if lacking := lacking_instructions(instruction_sets(), cpu_flags()):
        build.warn(
            f"This llama.cpp was built without {', '.join(lacking)}, which this CPU has, and may "
            f"be several times slower than it could be; {install_engine('llamacpp')}."
        )
    options = target.variant.options

    def link(folder: Path) -> None:
        (folder / MODEL_FILE).symlink_to(options["file"])
        write_facts(folder, {})

    def convert(folder: Path) -> None:
        whole = build.checkpoint().with_name(MODEL_FILE)
        has_tokenizer = converter.convert(build.checkpoint(), whole)
        converter.quantize(whole, folder / MODEL_FILE, options["kind"], target.threads)
        write_facts(folder, {"gguf_has_tokenizer": has_tokenizer})

    return build.cached("gguf", link if "file" in options else convert, **options)


def load(artifact: Path, target: EngineTarget) -> Session:
    from ._llamacpp.session import LlamaSession

    session = LlamaSession(artifact / MODEL_FILE, target.threads)
    if session.vocabulary_size != target.vocabulary_size:
        raise Unavailable(
            f"it has {session.vocabulary_size} tokens, and the model has {target.vocabulary_size}; "
            "name the model that the file was converted from"
        )
    session.ran |= read_facts(artifact) | {"instruction_sets": instruction_sets()}
    return session


def export(artifact: Path, target: EngineTarget, folder: Path) -> str:
    from ._llamacpp import session

    copy_files(artifact, folder, MODEL_FILE)
    return f"""{source_of(session)}

def load(threads):
    return LlamaSession(HERE / "{MODEL_FILE}", threads)
"""


def variant_for(file: Path, allow_pickle: bool) -> Variant | None:
    if file.suffix.lower() != ".gguf":
        return None
    if importlib.util.find_spec("llama_cpp") is None:
        raise InputError(f"{file.name} needs llama.cpp; {install_engine('llamacpp')}")
    import llama_cpp

    from ._llamacpp.session import description_of, open_model

    model = open_model(file)
    description = description_of(model)
    llama_cpp.llama_model_free(model)
    found = (each for kind, each in PRECISIONS.items() if f" {kind}" in description)
    return Variant(name=file.name, precision=next(found, "int4"), devices=CPU, only_generates=True)


ENGINE = Engine(
    build=build, load=load, unavailable=unavailable, unsupported=unsupported, export=export
)
register_backend(Backend(variants=VARIANTS, engine=ENGINE, variant_for=variant_for))
