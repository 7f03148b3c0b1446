"""Turns a request into what a training step needs: its data, its loss and its optimizer."""

import collections
import functools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoTokenizer

from photofinish.datasets import samples
from photofinish.datasets.data_spec import resolve
from photofinish.datasets.images import decoded
from photofinish.datasets.source import Lazy
from photofinish.datasets.source import Source as DataSource
from photofinish.datasets.store import preprocessed, readable
from photofinish.errors import InputError
from photofinish.interfaces import Model
from photofinish.loading import sources, texts
from photofinish.loading.graph_models import check_has_layers
from photofinish.loading.language_config import context_of
from photofinish.loading.language_source import Source
from photofinish.loading.sampling import choose
from photofinish.request import Request
from photofinish.scenarios.training import live_objects, objective
from photofinish.scenarios.training.batches import DISTINCT_EXAMPLES, Batch, Data

TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """The data, loss and optimizer of a step. `facts` go into the rows' params."""

    data: Data
    loss: objective.Loss
    optimizer: objective.MakeOptimizer
    facts: dict[str, Any]
    notes: Sequence[str] = ()


def for_model(
    name: str, model: Model, source: DataSource | None, request: Request, folder: Path
) -> TrainingSetup:
    """Makes the setup of any model but a language model.

    Real examples go through a loader that decodes and preprocesses them, as in training.
    """
    check_has_layers(name, model.module)
    own = live_objects.take_over(Path(request.live)) if request.live else live_objects.Given()
    if own.dataset is not None:
        data, count = live_objects.as_data(own, model)
        facts: dict[str, Any] = {"dataset": type(own.dataset).__name__, "epoch_samples": count}
        return _setup(data, model.classifies, own, request, facts)
    chosen = choose(model, replace(request, sample_every_class=False), False, folder, source)
    model, examples = chosen.model, chosen.scored
    faults: dict[int, str] = {}
    collections.deque(readable(examples.items, faults), maxlen=0)
    indices = [index for index in range(len(examples.items)) if index not in faults]
    if not indices:
        raise sources.nothing_readable(examples.name, faults.get(0, "there is none"))
    synthetic = examples.name in samples.NAMES.values()
    labels = [None] * len(examples.items) if examples.labels is None else examples.labels
    dataset: Sequence[Any] = Lazy(lambda index: (examples.items[index], labels[index]), indices)
    ready = synthetic and not request.workers
    # On a CPU, the examples that a worker holds count towards the row's memory.
    dataset = list(dataset[:DISTINCT_EXAMPLES]) if ready else dataset
    data = Data(dataset, functools.partial(_collated, model.preprocess), ready)
    unreadable = sources.from_here([*chosen.unreadable, *faults.values()])
    facts = {
        "dataset": examples.name,
        "labelled": examples.labels is not None,
        "epoch_samples": None if synthetic else chosen.available - len(faults),
        "unreadable": sources.named_faults(unreadable),
    }
    notes = [*chosen.notes, *(f"Left out {each}" for each in unreadable)]
    return _setup(data, model.classifies, own, request, facts, notes)


def for_language(name: str, source: Source, config: Any, request: Request) -> TrainingSetup:
    """Makes a language model's setup. Each example is a window of text, and its own target."""
    context = context_of(config)
    (length,) = request.seq_len or [min(TOKENS, context or TOKENS)]
    if length < 2 or (context and length > context):
        raise InputError(
            f"{name} trains on 2 to {context or 'any number of'} tokens; correct --seq-len"
        )
    if source.random_weights:
        draw = random.Random(0).choices
        tokens = draw(range(config.get_text_config().vocab_size), k=DISTINCT_EXAMPLES * length)
        facts: dict[str, Any] = {"dataset": "random tokens"}
    else:
        saved = request.tokenizer or source.model.checkpoint
        tokenizer = AutoTokenizer.from_pretrained(saved, trust_remote_code=source.trust_remote_code)
        text = resolve(request.data, request)
        tokens = texts.read_tokens(text, tokenizer, None)
        facts = {"dataset": texts.name_of(text)}
        facts["epoch_samples"] = max(len(tokens) // length, 1) if request.data else None
    count = min(max(len(tokens) // length, 1), request.max_examples() or len(tokens))
    windows = torch.from_numpy(np.resize(tokens, (count, length)))
    labelled = not request.loss or config.is_encoder_decoder
    ready = not request.workers and (source.random_weights or not request.data)
    data = Data(windows, functools.partial(_windows, labelled=labelled), ready)
    notes = []
    if source.random_weights and request.data:
        notes.append("Random weights have no tokenizer, so --data is not read.")
    return _setup(data, None, live_objects.Given(), request, facts, notes)


def check_learns(name: str, module: nn.Module) -> None:
    if not any(each.requires_grad for each in module.parameters()):
        raise InputError(f"{name} has no parameter that requires a gradient; unfreeze some")


def _setup(
    data: Data,
    classifies: bool | None,
    own: live_objects.Given,
    request: Request,
    facts: dict[str, Any],
    notes: Sequence[str] = (),
) -> TrainingSetup:
    loss = request.loss if own.loss is None else own.loss
    optimizer = own.optimizer or (request.optimizers or [objective.OPTIMIZER])[0]
    inputs, _ = data.first(2)
    facts |= {
        "input_shapes": {k: list(v.shape[1:]) for k, v in inputs.items() if k != "labels"},
        "tokens": inputs["input_ids"][0].numel() if "input_ids" in inputs else None,
        "loader": not data.ready,
        "loss": "usual" if loss is None else objective.title(loss),
        "optimizer": objective.title(optimizer),
        "learning_rate": request.learning_rate,
        "epoch_samples": request.epoch_samples or facts.get("epoch_samples"),
    }
    return TrainingSetup(
        data=data,
        loss=objective.loss_for(loss, classifies),
        optimizer=objective.optimizer_for(optimizer, request.learning_rate),
        facts={key: value for key, value in facts.items() if value is not None},
        notes=notes,
    )


def _collated(preprocess: Any, examples: Sequence[tuple[Any, int | None]]) -> Batch:
    items, labels = zip(*examples, strict=True)
    arrays = preprocessed([decoded(item) for item in items], preprocess)
    inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return inputs, None if labels[0] is None else torch.tensor(labels)


def _windows(windows: Sequence[torch.Tensor], labelled: bool) -> Batch:
    """Stacks windows into a batch. A model that is given labels computes its own loss."""
    ids = torch.stack(list(windows))
    return {"input_ids": ids} | ({"labels": ids} if labelled else {}), ids
