"""Loads a language model once, in a worker, to learn its limits, tokenize and measure ceilings."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from photofinish.datasets.data_spec import resolve
from photofinish.errors import InputError
from photofinish.loading import texts
from photofinish.loading.builder import language_model
from photofinish.loading.hub import fetching
from photofinish.loading.language_models import (
    context_of,
    load_as_stored,
    load_config,
    source_of,
    type_name,
    weights_id,
)
from photofinish.loading.language_source import Source
from photofinish.request import BASELINE, Request
from photofinish.scenarios.generation.scenario import FOR_A_FORWARD_PASS
from photofinish.scenarios.generation.specs import Lengths, Prepared
from photofinish.scenarios.generation.variants import baseline_on, ceilings_for, plan_variants
from photofinish.scenarios.scenario import Preparation
from photofinish.storage import cache

WINDOW, WINDOWS = 256, 8
CALIBRATION_TOKENS = 32
RANDOM_TOKENS = 2**16
NOT_FOR_GENERATION = (
    *("metric", "image_size", "candidates", "sort_by_length"),
    *(o.dest for o in FOR_A_FORWARD_PASS if o.dest != "prune_method"),
)


def prepare(preparation: Preparation) -> Prepared:
    name, request, devices = preparation.name, preparation.request, preparation.devices
    if not (model := language_model(name, replace(request, outputs=None))):
        raise InputError(
            f"{name} does not generate text, as a causal or encoder-decoder model of Transformers "
            "does by its Hub id or folder; use `photofinish run`"
        )
    if flags := request.flags_among(NOT_FOR_GENERATION):
        cure = "; a folder that save_pretrained wrote can be the model" if request.weights else ""
        raise InputError(f"{name} generates text, so leave out {', '.join(flags)}{cure}")
    torch.set_num_threads(request.threads or preparation.machine.cores or 1)
    source = source_of(model, request)
    with fetching(model.checkpoint):
        config = load_config(source, offline=False)
        sweep = sweep_of(name, request, config)
        tokens, calibration = _tokens(source, request, config)
        module = load_as_stored(source)
    window = min(WINDOW, context_of(config) or WINDOW, len(tokens))
    windows = min(len(tokens) // window, request.max_examples(WINDOWS) or len(tokens))
    np.save(tokens_file := preparation.folder / "tokens.npy", tokens)
    parameters = module.num_parameters()
    baselines = {device: baseline_on(device, parameters, request.baseline) for device in devices}
    planned_variants = plan_variants(request.backends, baselines)
    dataset = texts.name_of(resolve(request.data, request))
    params = {
        "weights": weights_id(source, module),
        "data": cache.digest(tokens, windows, calibration),
        "checkpoint": model.checkpoint,
        "random_weights": source.random_weights,
        "parameters": parameters,
        "encoder_decoder": bool(config.is_encoder_decoder),
        "dataset": "random tokens" if source.random_weights else dataset,
    }
    why = "as asked" if request.baseline else "since FP32 does not fit"
    narrow = [f"{name} on {on}" for on, name in baselines.items() if name != BASELINE]
    params |= {"baseline": f"{' and '.join(narrow)}, {why}"} if narrow else {}
    notes = [f"The baseline is {params['baseline']}."] if narrow else []
    if module.dtype != torch.float32 and BASELINE in baselines.values():
        notes.append(
            f"{name} is stored in {type_name(module.dtype)}, and its baseline runs in FP32; "
            "--baseline chooses another precision."
        )
    if source.random_weights and request.data:
        notes.append("Random weights have no perplexity, so --data is not read.")
    return Prepared(
        name=name,
        source=source,
        tokens_file=tokens_file,
        windows=0 if source.random_weights else windows,
        window=window,
        calibration=calibration,
        sweep=sweep,
        planned_variants=planned_variants,
        baselines={on: next(e for e in planned_variants if e.device == on) for on in devices},
        ceilings=ceilings_for(planned_variants),
        params=params,
        notes=notes,
        example_bytes=8 * sweep[-1].prompt_tokens,
    )


def sweep_of(name: str, request: Request, config: Any) -> list[Lengths]:
    """Lists the lengths from the shortest up. Encoder and decoder each get the whole context."""
    sweep, context = [Lengths(**each) for each in request.lengths], context_of(config)
    first, last = sweep[0], sweep[-1]
    if first.phase == "prefill" and request.new_tokens not in (None, (1,)):
        raise InputError("prefill alone gives one token; leave out --new-tokens")
    if first.phase == "decode" and min(first.prompt_tokens, first.new_tokens) < 2:
        raise InputError("decode alone needs --prompt-tokens and --new-tokens of 2 or more")
    if (beams := first.beams) > config.get_text_config().vocab_size // 2:
        raise InputError(f"{name} has too few tokens for {beams} beams; lower --beams")
    longest = (max if config.is_encoder_decoder else sum)([last.prompt_tokens, last.new_tokens])
    if context and longest > context:
        raise InputError(
            f"{last.prompt_tokens} prompt and {last.new_tokens} new tokens are past the context of "
            f"{name}, which is {context}; lower --prompt-tokens or --new-tokens"
        )
    return sweep


def _tokens(source: Source, request: Request, config: Any) -> tuple[list[int], list[int]]:
    """Gives the tokens of the scored text, and other tokens to calibrate on."""
    vocabulary = config.get_text_config().vocab_size
    if source.random_weights:
        drawn = np.random.default_rng(0).integers(vocabulary, size=RANDOM_TOKENS).tolist()
        tokens, calibration = drawn[CALIBRATION_TOKENS:], drawn
    else:
        place = request.tokenizer or source.model.checkpoint
        tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=source.trust_remote_code)
        calibration = texts.tokenize(texts.CALIBRATION, tokenizer)
        if len(set(calibration)) < 2 or max(calibration) >= vocabulary:
            raise InputError(f"{place} has no tokenizer that fits the model; give --tokenizer")
        read = functools.partial(texts.read_tokens, tokenizer=tokenizer)
        windows = request.max_examples(WINDOWS)
        tokens = read(resolve(request.data, request), wanted=windows and windows * WINDOW)
        if calibration_data := resolve(request.calibration_data, request):
            calibration = read(calibration_data, wanted=CALIBRATION_TOKENS)
            if calibration[:CALIBRATION_TOKENS] == tokens[:CALIBRATION_TOKENS]:
                raise InputError("the text to calibrate on is also scored; give another")
    return tokens, calibration[: min(CALIBRATION_TOKENS, (context_of(config) or WINDOW) // 2)]
