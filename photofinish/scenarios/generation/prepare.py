"""Loads a language model once, in a worker, to learn its limits, tokenize and measure ceilings."""

import functools
import itertools
import json
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from photofinish.datasets.data_spec import resolve
from photofinish.errors import InputError
from photofinish.loading import texts
from photofinish.loading.builder import language_model
from photofinish.loading.hub import fetching
from photofinish.loading.language_config import context_of
from photofinish.loading.language_models import (
    load_as_stored,
    load_config,
    source_of,
    type_name,
    weights_id,
)
from photofinish.loading.language_source import Source
from photofinish.loading.prompts import Prompt, read_prompts
from photofinish.request import BASELINE, Request
from photofinish.scenarios.candidates import open_candidates
from photofinish.scenarios.generation import layer_inputs
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.scenario import FOR_A_FORWARD_PASS, check_prompt_options
from photofinish.scenarios.generation.specs import (
    CALIBRATION_FILE,
    PROMPTS_FILE,
    TOKENIZER_FOLDER,
    TOKENS_FILE,
    Prepared,
)
from photofinish.scenarios.generation.variants import baseline_on, ceilings_for, plan_variants
from photofinish.scenarios.scenario import Preparation
from photofinish.storage import cache

WINDOW, WINDOWS = 256, 8
CALIBRATION_TOKENS = 32
RANDOM_TOKENS = 2**16
NOT_FOR_GENERATION = (
    *("metric", "image_size", "sort_by_length"),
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
    source, folder = source_of(model, request), preparation.folder
    candidates = open_candidates(request)
    with fetching(model.checkpoint):
        config = load_config(source, offline=False)
        tokenizer = _tokenizer(source, request, config)
        if prompts := _prompts(request, tokenizer, config):
            request = replace(request, prompt_tokens=(max(len(each.tokens) for each in prompts),))
        sweep = sweep_of(name, request, config)
        tokens, calibration, long_calibration = _tokens(source, request, config, tokenizer)
        module = load_as_stored(source)
    window = min(WINDOW, context_of(config) or WINDOW, len(tokens))
    windows = min(len(tokens) // window, request.max_examples(WINDOWS) or len(tokens))
    long_calibration = without_stretches_of(tokens[: windows * window], long_calibration)
    _store(folder, tokens, long_calibration, prompts, tokenizer)
    parameters = module.num_parameters()
    baselines = {device: baseline_on(device, parameters, request.baseline) for device in devices}
    planned_variants = plan_variants(request, baselines, type(module).__name__, candidates)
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
    if prompts:
        params["prompts"] = _described(prompts, str(request.prompts))
    if candidates:
        params["candidates"] = {k: each.variant.options["digest"] for k, each in candidates.items()}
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
    if prompts and tokenizer.chat_template and any(isinstance(e.given, str) for e in prompts):
        notes.append("Plain texts get no chat template; for that, give the prompts as messages.")
    vocabulary = tokenizer and (tokenizer.get_vocab(), tokenizer.chat_template)
    hardware = vars(replace(preparation.machine, cores=None))
    return Prepared(
        name=name,
        source=source,
        folder=folder,
        artifact_key=cache.digest(params["weights"], config.to_diff_dict(), vocabulary, hardware),
        vocabulary_size=config.get_text_config().vocab_size,
        context=context_of(config),
        end_tokens=_end_tokens(module, tokenizer),
        prompts=len(prompts),
        first_prompt=prompts[0].given if prompts else None,
        candidates=candidates,
        windows=0 if source.random_weights else windows,
        window=window,
        calibration=calibration,
        calibration_id=cache.digest(long_calibration) if long_calibration else None,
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
        cure = "shorten the longest prompt" if request.prompts else "lower --prompt-tokens"
        raise InputError(
            f"{last.prompt_tokens} prompt and {last.new_tokens} new tokens are past the context of "
            f"{name}, which is {context}; {cure}, or lower --new-tokens"
        )
    return sweep


def _tokenizer(source: Source, request: Request, config: Any) -> Any:
    """Loads the tokenizer. Random weights need one only for the user's prompts."""
    if source.random_weights and not request.prompts:
        return None
    place = request.tokenizer or source.model.checkpoint
    tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=source.trust_remote_code)
    tokens = texts.tokenize(texts.CALIBRATION, tokenizer)
    if len(set(tokens)) < 2 or max(tokens) >= config.get_text_config().vocab_size:
        raise InputError(f"{place} has no tokenizer that fits the model; give --tokenizer")
    return tokenizer


def _prompts(request: Request, tokenizer: Any, config: Any) -> list[Prompt]:
    if not request.prompts:
        return []
    check_prompt_options(request)
    return read_prompts(request.prompts, request.encoding, tokenizer, context_of(config))


def _described(prompts: list[Prompt], file: str) -> dict[str, Any]:
    lengths = [len(each.tokens) for each in prompts]
    return {
        "name": Path(file).name,
        "count": len(lengths),
        "min": min(lengths),
        "median": statistics.median_high(lengths),
        "digest": cache.digest([each.tokens for each in prompts]),
    }


def _tokens(
    source: Source, request: Request, config: Any, tokenizer: Any
) -> tuple[list[int], list[int], list[int]]:
    """Gives the scored text, a few other tokens to calibrate on, and all of --calibration-data."""
    short = min(CALIBRATION_TOKENS, (context_of(config) or WINDOW) // 2)
    if source.random_weights:
        vocabulary = config.get_text_config().vocab_size
        drawn = np.random.default_rng(0).integers(vocabulary, size=RANDOM_TOKENS).tolist()
        return drawn[CALIBRATION_TOKENS:], drawn[:short], []
    read = functools.partial(texts.read_tokens, tokenizer=tokenizer)
    windows = request.max_examples(WINDOWS)
    tokens = read(resolve(request.data, request), wanted=windows and windows * WINDOW)
    if not (calibration_data := resolve(request.calibration_data, request)):
        return tokens, texts.tokenize(texts.CALIBRATION, tokenizer)[:short], []
    wanted = layer_inputs.SEQUENCES * layer_inputs.WIDTH
    calibration = read(calibration_data, wanted=wanted)[:wanted]
    if calibration[:CALIBRATION_TOKENS] == tokens[:CALIBRATION_TOKENS]:
        raise InputError("the text to calibrate on is also scored; give another")
    return tokens, calibration[:short], calibration


def without_stretches_of(scored: list[int], tokens: list[int]) -> list[int]:
    """Leaves out each stretch of `CALIBRATION_TOKENS` tokens that the scored text has too."""

    def stretches(text: list[int]) -> Iterator[tuple[int, ...]]:
        starts = range(len(text) - CALIBRATION_TOKENS + 1)
        return (tuple(text[start : start + CALIBRATION_TOKENS]) for start in starts)

    own = set(stretches(tokens))
    shared, kept = own and own.intersection(stretches(scored)), np.ones(len(tokens), bool)
    for start, stretch in enumerate(stretches(tokens)):
        if stretch in shared:
            kept[start : start + CALIBRATION_TOKENS] = False
    return list(itertools.compress(tokens, kept))


def _store(
    folder: Path, tokens: list[int], calibration: list[int], prompts: list[Prompt], tokenizer: Any
) -> None:
    np.save(folder / TOKENS_FILE, tokens)
    if calibration:
        np.save(folder / CALIBRATION_FILE, calibration)
    if prompts:
        (folder / PROMPTS_FILE).write_text(json.dumps([each.tokens for each in prompts]))
    if tokenizer:
        tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)


def _end_tokens(module: Any, tokenizer: Any) -> list[int]:
    ends = getattr(module.generation_config, "eos_token_id", None)
    found = [*(ends if isinstance(ends, list) else [ends]), tokenizer and tokenizer.eos_token_id]
    return sorted({each for each in found if each is not None})
