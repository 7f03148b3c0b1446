"""Loads a language model's settings and weights, in the precision and on the device of a row."""

from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.utils import logging

from photofinish.errors import InputError
from photofinish.interfaces import LanguageModel
from photofinish.loading.language_source import Source
from photofinish.loading.modules import DTYPES as DTYPES
from photofinish.loading.modules import weights_hash
from photofinish.processes import hub_kernels
from photofinish.request import Request
from photofinish.storage import cache

DRAW_BUFFER_SIZE = 2**24
RANDOM_OPERATORS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


def source_of(model: LanguageModel, request: Request) -> Source:
    return Source(
        model=model,
        folder=str(Path.cwd()),
        random_weights=request.random_weights,
        trust_remote_code=request.trust_remote_code,
    )


def weights_id(source: Source, model: Any) -> str:
    """Return a hash of the weights.

    Random weights are determined by the settings, so those are hashed.
    """
    settings = {key: value for key, value in model.config.to_dict().items() if key[0] != "_"}
    return cache.digest(settings) if source.random_weights else weights_hash(model)


def load_config(source: Source, offline: bool) -> Any:
    if source.random_weights and source.model.config:
        return AutoConfig.for_model(**source.model.config)
    trust = source.trust_remote_code
    checkpoint = source.model.checkpoint
    return AutoConfig.from_pretrained(checkpoint, trust_remote_code=trust, local_files_only=offline)


def load_model(
    source: Source, dtype: torch.dtype | str, device: torch.device, offline: bool = True
) -> Any:
    """Load a language model for inference.

    Only the step that prepares a run may download, by passing `offline=False`. Random weights are
    the same in every precision.
    """
    logging.disable_progress_bar()
    config = load_config(source, offline)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    options = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
    if source.random_weights:
        torch.manual_seed(0)
        with device, _DrawnInFp32(device), hub_kernels.allowed(source.trust_remote_code):
            model = kind.from_config(config, **options).eval().requires_grad_(False)
            if std := getattr(config, "random_embedding_std", None):
                model.get_input_embeddings().weight.normal_(std=std)
        return model
    name = source.model.checkpoint
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantized already, and a baseline is not; give the original")
    # "auto" then means the type of the weights themselves, which the settings may misstate.
    config.dtype = None
    options |= {"config": config, "local_files_only": offline, "use_kernels": False}
    with hub_kernels.allowed(source.trust_remote_code):
        model, loading = kind.from_pretrained(name, output_loading_info=True, **options)
    if missing := loading["missing_keys"]:
        raise InputError(
            f"{name} lacks {len(missing)} of the weights that generating needs, such as "
            f"{min(missing)}; give a whole checkpoint, or add --random-weights"
        )
    return model.to(device).eval().requires_grad_(False)


def load_as_stored(source: Source) -> Any:
    """Download the model and load it in its checkpoint's type. Random weights stay on `meta`."""
    if source.random_weights:
        return load_model(source, torch.float32, torch.device("meta"), offline=False)
    return load_model(source, "auto", torch.device("cpu"), offline=False)


def type_name(dtype: torch.dtype) -> str:
    """Spell a floating-point type as the reports do, such as BF16."""
    return str(dtype).replace("torch.bfloat", "BF").replace("torch.float", "FP")


class _DrawnInFp32(TorchDispatchMode):
    """A mode that draws random weights in FP32 and then casts them.

    A generator would give other numbers for another type. All draws go through one buffer, because
    weights that reused the memory of freed tensors would leave it fragmented.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._buffer = torch.empty(DRAW_BUFFER_SIZE, dtype=torch.float32, device=device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in RANDOM_OPERATORS or args[0].is_meta or not args[0].is_contiguous():
            return func(*args, **kwargs or {})
        for part in args[0].detach().view(-1).split(DRAW_BUFFER_SIZE):
            part.copy_(func(self._buffer[: len(part)], *args[1:], **kwargs or {}))
        return args[0]
