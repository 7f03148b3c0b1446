"""Models from Transformers: `bert`, `vit`, and any Hub id or local folder.

This file only registers them. `_transformers.py` builds them, and takes seconds to import.
"""

import importlib
import os
import re
from pathlib import Path

from photofinish import LanguageModel, Model, ModelRequest, register_model
from photofinish.loading import libraries

BERT = "textattack/bert-base-uncased-imdb"
VIT = "google/vit-base-patch16-224"


def preload(name: str) -> None:
    libraries.import_transformers()
    # Some vision models of Transformers take their backbone from timm.
    importlib.import_module("timm")
    importlib.import_module("._transformers", __package__)


@register_model("bert", f"BERT-base for sentiment, {BERT} or $PRETRAINED_MODEL_NAME")
def bert(request: ModelRequest) -> Model:
    from ._transformers import from_checkpoint, random_bert

    name = os.environ.get("PRETRAINED_MODEL_NAME") or BERT
    if name == BERT and request.random_weights:
        return random_bert(request)
    return from_checkpoint(name, request, as_classifier=True)


@register_model("vit", f"ViT-B/16 for ImageNet, {VIT}")
def vit(request: ModelRequest) -> Model:
    from ._transformers import from_checkpoint, random_vit

    return random_vit(request) if request.random_weights else from_checkpoint(VIT, request)


def _is_checkpoint(name: str) -> bool:
    """Return whether a name is a checkpoint's folder or looks like a Hub id.

    The plug-ins for files are asked first, so a missing file is not taken for a Hub id.
    """
    hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).is_file()
    return Path(name, "config.json").expanduser().is_file() or bool(hub_id)


def _generating(request: ModelRequest) -> LanguageModel | None:
    from ._transformers import generating

    return generating(request)


@register_model(
    "OWNER/NAME",
    "a Transformers or Sentence-Transformers model, from the Hub or a local folder",
    matches=_is_checkpoint,
    language=_generating,
)
def checkpoint(request: ModelRequest) -> Model:
    from ._transformers import from_checkpoint

    return from_checkpoint(request.name, request)
