"""Builds the models of Transformers, from a checkpoint or with random weights."""

import inspect
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    BertForSequenceClassification,
    ViTConfig,
    ViTForImageClassification,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as SEQ_TO_SEQ,
)
from transformers.utils import logging

from photofinish import InputError, LanguageModel, Model, ModelRequest
from photofinish.datasets.labels import SENTIMENTS, imagenet_classes, named_classes
from photofinish.datasets.preprocessing import Images, Tokens
from photofinish.interfaces import Head, Inputs
from photofinish.loading.hub import fetching
from photofinish.loading.weights import read_weights
from photofinish.processes import hub_kernels

from . import _sentences, _speech
from ._images import detector_edges, image_shape

TOKENS = 128
# A text is cut here at the latest, even if the model states no limit.
MAX_TOKENS = 8192
CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification")


def random_bert(request: ModelRequest) -> Model:
    config = BertConfig()
    tokens = _token_count(request, config)
    return Model(
        module=BertForSequenceClassification(config),
        task="text",
        preprocess=lambda texts: _hashed_tokens(texts, tokens, config.vocab_size),
        classes=SENTIMENTS,
        random_weights=True,
    )


def random_vit(request: ModelRequest) -> Model:
    shape = image_shape(request, (3, 224, 224), fixed=True)
    halves = (0.5,) * 3
    return Model(
        module=ViTForImageClassification(ViTConfig(num_labels=1000)),
        task="image",
        preprocess=Images(
            name="pixel_values", shape=shape, crop_share=1, squash=True, mean=halves, std=halves
        ),
        classes=imagenet_classes(),
        random_weights=True,
    )


def generating(request: ModelRequest) -> LanguageModel | None:
    """Return a `LanguageModel` if the checkpoint was saved from a class that generates text."""
    location = _location(request.name)
    with fetching(request.name):
        config = AutoConfig.from_pretrained(location, trust_remote_code=request.trust_remote_code)
        kinds = SEQ_TO_SEQ if config.is_encoder_decoder else CAUSAL
        own = getattr(config, "auto_map", {})
        classes = [own.get(f"AutoModelFor{kind}", "") for kind in ("CausalLM", "Seq2SeqLM")]
        known = {kinds.get(config.model_type), *(name.rpartition(".")[2] for name in classes)}
        declared = (config.architectures or [None])[0]
        generates = declared and (declared in known or declared.endswith("WithLMHeadModel"))
        embeds = generates and _sentences.steps_of(location)
    return LanguageModel(checkpoint=location) if generates and not embeds else None


def _location(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


@dataclass(frozen=True)
class Processed:
    """Preprocessing of images by the checkpoint's own processor."""

    processor: Any

    def __call__(self, items: Sequence[Any]) -> Inputs:
        return dict(self.processor(list(items), return_tensors="pt"))

    def export(self, folder: Path) -> str:
        self.processor.save_pretrained(folder)
        return """
from transformers import AutoImageProcessor

PROCESSOR = AutoImageProcessor.from_pretrained(HERE)


def preprocess(items):
    return {name: each.numpy() for name, each in PROCESSOR(items, return_tensors="pt").items()}
"""


def from_checkpoint(name: str, request: ModelRequest, as_classifier: bool = False) -> Model:
    logging.disable_progress_bar()
    location = _location(name)
    trust = {"trust_remote_code": request.trust_remote_code}
    with fetching(name), hub_kernels.allowed(request.trust_remote_code):
        config = AutoConfig.from_pretrained(location, **trust)
        images = hasattr(config, "num_channels") or hasattr(config, "backbone_config")
        declared = (config.architectures or [CLASSIFIERS[0] if config.num_labels > 2 else ""])[0]
        classifies = as_classifier or declared.endswith(CLASSIFIERS)
        steps = [] if classifies else _sentences.steps_of(location)
        if classifies:
            kind = AutoModelForImageClassification if images else AutoModelForSequenceClassification
        else:
            kind = AutoModel if steps else getattr(transformers, declared, AutoModel)
        if not (hears := declared.endswith(_speech.ARCHITECTURES) and not classifies):
            _check_takes_one_input(name, kind, config, classifies)
        config.use_cache = False
        missing: list[str] = []
        if request.random_weights:
            automatic = hasattr(kind, "from_config")
            module = kind.from_config(config, **trust) if automatic else kind(config)
        else:
            module, missing = _load(kind, location, config, request)
        if hears:
            # A CTC model lacks the vector that masks frames in training, and never reads it.
            untrained = request.random_weights or any("masked_spec" not in k for k in missing)
            model = _speech.speech_model(module, location, request)
            return replace(model, checkpoint=request.weights or name, random_weights=untrained)
        architecture = "SentenceTransformer" if steps else type(module).__name__
        module = _sentences.embedder(location, module, steps) if steps else module
        reader = AutoImageProcessor if images else AutoTokenizer
        size = _detector_size(request) if architecture.endswith("ForObjectDetection") else None
        processor = reader.from_pretrained(request.tokenizer or location, **trust, **size or {})
        own_limit = _sentences.max_length_of(location) if steps else None
    head = Head(
        architecture=architecture,
        labels=[config.id2label[index] for index in sorted(config.id2label or ())],
        problem_type=getattr(config, "problem_type", None),
    )
    preprocess: Processed | Tokens
    if images:
        preprocess, head = Processed(processor), replace(head, processor=processor)
        if size is None:
            blank = preprocess([torch.zeros(3, 64, 64, dtype=torch.uint8)])
            image_shape(request, blank["pixel_values"].shape[1:], fixed=True)
    elif processor.pad_token is None and (classifies or processor.eos_token is None):
        raise InputError(f"{name} has no padding token; give --tokenizer one that has")
    else:
        processor.pad_token = processor.pad_token or processor.eos_token
        length = _token_count(request, config, processor.model_max_length)
        limits = (_max_tokens(config, processor.model_max_length), processor.model_max_length)
        most = None if request.input_shape else min(*limits, own_limit or MAX_TOKENS)
        preprocess = Tokens(processor, length, max_length=most)
        # Only a tokenizer of the Tokenizers library gives the offsets that tasks need.
        has_offsets = hasattr(processor, "backend_tokenizer")
        head = replace(
            head, tokenizer=processor, max_length=most or length if has_offsets else None
        )
    classifies = classifies and config.num_labels > 1
    names = [config.id2label[index] for index in range(config.num_labels)] if classifies else []
    return Model(
        module=module,
        task="image" if images else "text",
        preprocess=preprocess,
        classes=named_classes(names),
        checkpoint=request.weights or name,
        random_weights=request.random_weights
        or any(classifies or "pooler" not in k for k in missing),
        classifies=classifies,
        head=head,
        batch_size=1 if size is not None and _sees_padding(module, processor) else None,
    )


def _sees_padding(detector: Any, processor: Any) -> bool:
    """Tell whether a detector would place its boxes on the padded batch, as YOLOS does."""
    takes_mask = "pixel_mask" in inspect.signature(detector.forward).parameters
    return not (takes_mask or dict(processor.size).get("height"))


def _detector_size(request: ModelRequest) -> dict[str, Any]:
    """Return the settings that give a detector's processor the size that the user asks for."""
    if edges := detector_edges(request):
        return {"size": dict(zip(("shortest_edge", "longest_edge"), edges, strict=True))}
    if request.input_shape:
        sides = image_shape(request, (3, 800, 800), fixed=False)[1:]
        return {"size": dict(zip(("height", "width"), sides, strict=True))}
    return {}


def _load(kind: Any, location: str, config: Any, request: ModelRequest) -> tuple[Any, list[str]]:
    """Load the model in the type that its weights are stored in, and name the missing ones.

    Transformers loads a `--weights` file too, since it renames some weights.
    """
    # "auto" then means the type of the weights themselves, which the settings may misstate.
    config.dtype = None
    options = {"config": config, "dtype": "auto", "use_kernels": False, "output_loading_info": True}
    if not request.weights:
        trust = request.trust_remote_code
        module, loading = kind.from_pretrained(location, trust_remote_code=trust, **options)
        return module, list(loading["missing_keys"])
    weights = read_weights(request.weights, request.allow_pickle)
    weights = {re.sub(r"^((module|_orig_mod)\.)+", "", key): each for key, each in weights.items()}
    if hasattr(kind, "from_config"):
        with torch.device("meta"):
            kind = type(kind.from_config(config, trust_remote_code=request.trust_remote_code))
    module, loading = kind.from_pretrained(
        None, state_dict=weights, ignore_mismatched_sizes=True, **options
    )
    unfilled = [*loading["missing_keys"], *(each[0] for each in loading["mismatched_keys"])]
    if unfilled := [key for key in unfilled if "pooler" not in key or len(unfilled) > 2]:
        raise InputError(
            f"{request.weights} lacks {len(unfilled)} of the model's weights in their shapes, such "
            f"as {min(unfilled)}; give the folder that save_pretrained wrote as the model"
        )
    return module, list(loading["missing_keys"])


def _check_takes_one_input(name: str, kind: Any, config: Any, classifies: bool) -> None:
    takes = getattr(kind, "main_input_name", "input_ids")
    decodes = getattr(config, "is_encoder_decoder", False) and takes == "input_ids"
    both = hasattr(config, "vision_config") and hasattr(config, "text_config")
    if not classifies and (decodes or both or takes not in ("input_ids", "pixel_values")):
        raise InputError(
            f"{name} takes more than a text or an image; give it as file.py:function, "
            "with the inputs in an .npz file"
        )


def _max_tokens(config: Any, longest: int) -> int:
    max_tokens = getattr(config, "max_position_embeddings", None) or 2**20
    # RoBERTa keeps its first two positions for padding.
    return longest if max_tokens == longest + 2 else max_tokens


def _token_count(request: ModelRequest, config: Any, longest: int = 2**20) -> int:
    max_tokens = _max_tokens(config, longest)
    tokens, *rest = request.input_shape or (min(TOKENS, max_tokens),)
    if rest or not 3 <= tokens <= max_tokens:
        raise InputError(
            f"for {request.name}, --input-shape is a count of tokens, 3 to {max_tokens}"
        )
    return tokens


def _hashed_tokens(texts: Sequence[str], tokens: int, vocabulary: int) -> Inputs:
    """Hash each word to an id, then pad. This replaces a tokenizer, which would need a download."""
    ids = torch.zeros(len(texts), tokens, dtype=torch.int64)
    for row, text in zip(ids, texts, strict=True):
        words = re.findall(r"\w+|\S", text.lower())[:tokens]
        row[: len(words)] = torch.tensor(
            [1 + zlib.crc32(w.encode()) % (vocabulary - 1) for w in words]
        )
    return {
        "input_ids": ids,
        "token_type_ids": torch.zeros_like(ids),
        "attention_mask": (ids > 0).long(),
    }
