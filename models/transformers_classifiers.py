"""Text and image classifiers from Transformers: `bert`, `vit`, and any Hub id or local folder."""

import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torchvision import transforms
from transformers import (
    AttentionMaskInterface,
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    BertForSequenceClassification,
    ViTConfig,
    ViTForImageClassification,
)
from transformers.masking_utils import sdpa_mask
from transformers.utils import logging

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.interfaces import Inputs

from ._hub import fetching
from ._images import image_shape, imagenet_classes, stacked

BERT = "textattack/bert-base-uncased-imdb"
VIT = "google/vit-base-patch16-224"
TOKENS = 128
FILE_SUFFIXES = (".py", ".pt", ".pth", ".pt2", ".onnx", ".safetensors")
SENTIMENTS = (("negative", "neg"), ("positive", "pos"))


@register_model("bert", f"BERT-base for sentiment, {BERT} or $PRETRAINED_MODEL_NAME")
def bert(request: ModelRequest) -> Model:
    name = os.environ.get("PRETRAINED_MODEL_NAME") or BERT
    if name != BERT or not request.random_weights:
        return _from_checkpoint(name, request)
    config = BertConfig()
    tokens = _token_count(request, config)
    return Model(
        module=BertForSequenceClassification(config),
        task="text",
        preprocess=lambda texts: _hashed_tokens(texts, tokens, config.vocab_size),
        classes=SENTIMENTS,
        random_weights=True,
    )


@register_model("vit", f"ViT-B/16 for ImageNet, {VIT}")
def vit(request: ModelRequest) -> Model:
    if not request.random_weights:
        return _from_checkpoint(VIT, request)
    size = image_shape(request, (3, 224, 224), fixed=True)[1:]
    steps = [transforms.Resize(size), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    return Model(
        module=ViTForImageClassification(ViTConfig(num_labels=1000)),
        task="image",
        preprocess=stacked("pixel_values", transforms.Compose(steps)),
        classes=imagenet_classes(),
        random_weights=True,
    )


def _is_checkpoint(name: str) -> bool:
    hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and Path(name).suffix not in FILE_SUFFIXES
    return Path(name, "config.json").is_file() or bool(hub_id and not Path(name).is_file())


@register_model(
    "OWNER/NAME",
    "a Transformers text or image classifier, from the Hub or a local folder",
    matches=_is_checkpoint,
)
def checkpoint(request: ModelRequest) -> Model:
    return _from_checkpoint(request.name, request)


def _from_checkpoint(name: str, request: ModelRequest) -> Model:
    logging.disable_progress_bar()
    with fetching(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        images = hasattr(config, "num_channels")
        auto = AutoModelForImageClassification if images else AutoModelForSequenceClassification
        if request.random_weights:
            module, untrained = auto.from_config(config, trust_remote_code=False), True
        else:
            module, loading = auto.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
            untrained = bool(loading["missing_keys"])
        reader = AutoImageProcessor if images else AutoTokenizer
        processor = reader.from_pretrained(name, trust_remote_code=False)
    if images:
        settings: dict[str, Any] = {}
        blank = processor([torch.zeros(3, 64, 64, dtype=torch.uint8)], return_tensors="pt")
        image_shape(request, blank["pixel_values"].shape[1:], fixed=True)
    elif processor.pad_token is None:
        raise InputError(f"{name} has no padding token; give a checkpoint that classifies text")
    else:
        tokens = _token_count(request, config)
        settings = {"padding": "max_length", "truncation": True, "max_length": tokens}
    return Model(
        module=module,
        task="image" if images else "text",
        preprocess=lambda items: dict(processor(list(items), return_tensors="pt", **settings)),
        classes=_classes([config.id2label[index] for index in range(config.num_labels)]),
        checkpoint=name,
        random_weights=untrained,
    )


def _classes(names: list[str]) -> Sequence[Sequence[str]]:
    if len(names) == 1000 and names[0].startswith("tench"):
        return imagenet_classes()
    # Two unnamed classes are in the order of IMDb and SST-2.
    if names == ["LABEL_0", "LABEL_1"]:
        return [[name, *usual] for name, usual in zip(names, SENTIMENTS, strict=True)]
    short = {word: pair for pair in SENTIMENTS for word in pair}
    return [[name, *short.get(name.lower(), ())] for name in names]


def _token_count(request: ModelRequest, config: Any) -> int:
    most = getattr(config, "max_position_embeddings", None) or 2**20
    tokens, *rest = request.input_shape or (min(TOKENS, most),)
    if rest or not 3 <= tokens <= most:
        raise InputError(f"for {request.name}, --input-shape is a count of tokens, 3 to {most}")
    return tokens


def _hashed_tokens(texts: Sequence[str], tokens: int, vocabulary: int) -> Inputs:
    """Stands in for a tokenizer, which would need a download: an id per word, then padding."""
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


def mask_only_if_given(**arguments: Any) -> torch.Tensor | None:
    """While it is traced or captured, Transformers can turn no mask into an all-true one.

    That mask takes attention off its fused kernel, which makes the model three times slower.
    """
    unmasked = arguments.get("attention_mask") is None and arguments.get("local_size") is None
    if unmasked and arguments.get("allow_is_bidirectional_skip"):
        return None
    return sdpa_mask(**arguments)


AttentionMaskInterface.register("sdpa", mask_only_if_given)
