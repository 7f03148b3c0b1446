"""Sentence-Transformers checkpoints: an encoder, then pooling and the steps that follow it."""

import json
import pkgutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.utils import cached_file

from photofinish import InputError

POOLINGS = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
}


class Embedder(nn.Module):
    output_names = ("embedding",)

    def __init__(self, encoder: nn.Module, pooling: str, steps: list[nn.Module]) -> None:
        super().__init__()
        self.encoder, self.pooling, self.steps = encoder, pooling, nn.Sequential(*steps)

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        return self.pool(self.encoder(**inputs)[0], inputs["attention_mask"])

    def pool(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Does all that follows the encoder. A `--candidate` that is only an encoder gets this."""
        weights = mask.unsqueeze(-1).to(states.dtype)
        if self.pooling == "mean":
            pooled = (states * weights).sum(1) / weights.sum(1).clamp(min=1)
        elif self.pooling == "max":
            pooled = states.masked_fill(weights == 0, -1e4).amax(1)
        elif self.pooling == "lasttoken":
            last = (mask.cumsum(1) == mask.sum(1, keepdim=True)).unsqueeze(-1)
            pooled = (states * weights * last).sum(1)
        else:
            pooled = states[:, 0]
        return self.steps(pooled)


class Normalize(nn.Module):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(input, dim=1)


def steps_of(name: str) -> list[dict[str, Any]]:
    """Return the steps after the encoder, or none if this is not a Sentence-Transformers model."""
    return (_optional_json(name, "modules.json") or [])[1:]


def max_length_of(name: str) -> int | None:
    """Return the number of tokens at which Sentence-Transformers cuts this model's texts."""
    return (_optional_json(name, "sentence_bert_config.json") or {}).get("max_seq_length")


def _optional_json(name: str, file: str) -> Any:
    quietly = {"_raise_exceptions_for_missing_entries": False}
    found = cached_file(name, file, _raise_exceptions_for_connection_errors=False, **quietly)
    return json.loads(Path(found).read_bytes()) if found else None


def embedder(name: str, encoder: nn.Module, steps: list[dict[str, Any]]) -> Embedder:
    poolings: list[str] = []
    layers: list[nn.Module] = []
    for step in steps:
        kind = step["type"].rpartition(".")[2]
        if kind == "Normalize":
            layers.append(Normalize())
        elif kind == "Pooling":
            config = _config(name, step)
            modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
            modes = [POOLINGS.get(mode, mode) for mode in modes if mode != "include_prompt"]
            poolings += modes or [str(config.get("pooling_mode"))]
        elif kind == "Dense":
            config = _config(name, step)
            linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
            weights = load_file(cached_file(name, f"{step['path']}/model.safetensors"))
            linear.load_state_dict({k.removeprefix("linear."): v for k, v in weights.items()})
            activation = config["activation_function"].rpartition(".")[2]
            layers += [linear, pkgutil.resolve_name(f"torch.nn:{activation}")()]
        else:
            poolings.append(kind)
    if len(poolings) != 1 or poolings[0] not in POOLINGS.values():
        raise InputError(
            f"{name} pools by {', '.join(poolings) or 'nothing'}, which photofinish does not "
            "build; give it as file.py:function"
        )
    dtype = next(encoder.parameters()).dtype
    return Embedder(encoder, poolings[0], [layer.to(dtype) for layer in layers])


def _config(name: str, step: dict[str, Any]) -> dict[str, Any]:
    return json.loads(Path(cached_file(name, f"{step['path']}/config.json")).read_bytes())
