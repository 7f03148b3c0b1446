"""Estimates of text generation: prefill, and the decode steps that follow it."""

import functools
import inspect
import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from photofinish.errors import InputError
from photofinish.estimation.fake_gpu import META
from photofinish.estimation.fake_model import FakeModel
from photofinish.estimation.memory_tracker import Tracer
from photofinish.estimation.scenarios.scenario import (
    FORWARD_ONLY_NAMES,
    EstimatedScenario,
    ModelToEstimate,
    Step,
)
from photofinish.estimation.trace import Case, Hardware, Trace
from photofinish.loading.hub import fetching
from photofinish.loading.language_models import load_config, load_model, source_of
from photofinish.results.schema import LENGTHS, lengths_in_words
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import cached_tensors
from photofinish.scenarios.generation.prepare import sweep_of
from photofinish.scenarios.generation.specs import RowSpec
from photofinish.scenarios.training.prepare import check_language_flags
from photofinish.scenarios.training.recipes import ESTIMATED, Recipe


def steps(asked: ModelToEstimate) -> list[Step]:
    """Builds the language model and returns a step for each prompt length and output length."""
    request, language = asked.request, asked.language
    if language is None:
        raise InputError(f"{asked.name} does not generate text; estimate its inference instead")
    check_language_flags(asked.name, request)
    if request.seq_len and request.prompt_tokens:
        raise InputError("--seq-len and --prompt-tokens both set the prompt; give one of them")
    source = source_of(language, request)
    request = replace(request, prompt_tokens=request.prompt_tokens or request.seq_len)
    with fetching(language.checkpoint):
        sweep = sweep_of(asked.name, request, load_config(source, offline=False))
        module = load_model(source, torch.float32, META, offline=False)
    return [
        Step(
            module=module,
            params=vars(lengths) | {"case": lengths_in_words(vars(lengths))},
            trace=functools.partial(trace_step, module, lengths),
        )
        for lengths in sweep
    ]


def trace_row(spec: RowSpec, hardware: Hardware) -> Trace:
    """Traces a planned baseline in its own precision, without reading the weights."""
    os.chdir(spec.prepared.source.folder)
    source = replace(spec.prepared.source, random_weights=True)
    model = load_model(source, torch.float32, META)
    recipe = Recipe(precision=ESTIMATED[spec.prepared.baselines[spec.device].precision])
    case = Case(recipe=recipe, batch_size=spec.batch_size, hardware=hardware)
    return trace_step(model, spec.lengths, case)


def trace_step(model: Any, lengths: Lengths, case: Case) -> Trace:
    """Traces prefill and the last decode step, with Transformers' growing cache."""
    rows, decodes = case.batch_size * lengths.beams, lengths.new_tokens - 1
    with FakeModel(model, case) as fake, fake.inferring():
        tracer, encodes = fake.tracer, model.config.is_encoder_decoder
        last_only = "logits_to_keep" in inspect.signature(model.forward).parameters

        def tokens(count: int) -> Tensor:
            return torch.ones(rows, count, dtype=torch.int64, device=tracer.device)

        def call(**inputs: Any) -> Any:
            inputs |= {"decoder_input_ids": tokens(1)} if encodes else {}
            output = fake.module(
                use_cache=True, **inputs | ({"logits_to_keep": 1} if last_only else {})
            )
            output.logits = output.logits[:, -1].to(torch.float32, copy=True)
            for each in cached_tensors(output.get("past_key_values")):
                tracer.label(each, "kv_cache")
            return output

        with tracer.phase("prefill"):
            prompt = lengths.prompt_tokens
            first = call(input_ids=tokens(prompt), attention_mask=tokens(prompt))
        if decodes and (cache := first.get("past_key_values")) is not None:
            _grow(getattr(cache, "self_attention_cache", cache), decodes - 1, tracer)
            read = {"encoder_outputs": (first.get("encoder_last_hidden_state"),)}
            with tracer.phase("decode"):
                given = read if encodes else {"input_ids": tokens(1)}
                mask = tokens(prompt if encodes else prompt + decodes)
                call(past_key_values=cache, attention_mask=mask, **given)
            del read, given
        first = cache = None
        return fake.trace({"decode": decodes, "prefill": int(lengths.phase != "decode")})


def _grow(cache: Any, count: int, tracer: Tracer) -> None:
    """Adds `count` tokens to the cache, in place of the decode steps that are not traced."""
    for layer in cache.layers if count else ():
        if isinstance(getattr(layer, "keys", None), Tensor):
            layer.update(
                *(t[:, :, :1].expand(-1, -1, count, -1) for t in (layer.keys, layer.values))
            )
            tracer.label(layer.keys, "kv_cache")
            tracer.label(layer.values, "kv_cache")


SCENARIO = EstimatedScenario(
    name="generation",
    steps=steps,
    trace_row=trace_row,
    precision_names=FORWARD_ONLY_NAMES,
    own_flags=lambda request, _: request.flags_among(LENGTHS),
    own_flags_advice="is for generating text; give --seq-len instead",
)
