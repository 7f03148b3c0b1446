"""Test the generation loops, the key-value cache and the kernels, in the test's own process."""

from dataclasses import replace

import pytest
import torch
from language import CALIBRATION, TEXTS, TRAINED, as_one_batch, load, one_by_one
from photofinish.backends._quant.dynamic_linear import DynamicLinear
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from photofinish import Decoding, Layer, ModelRequest, Unavailable, registry
from photofinish.scenarios.generation import scoring
from photofinish.scenarios.generation.attention import NO_WINDOW, attend_to_cache
from photofinish.scenarios.generation.conversion import ConvertedModel
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import GenerateLoop, padded
from photofinish.scenarios.generation.variants import decoding_of

LOOPS = {loop: Decoding(loads="fp32", loop=loop) for loop in ("generate", "static")}
PROMPTS = [list(range(20, 29)), [250, 3], [9, 8, 120, 6, 5], list(range(90, 97))]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "gpt2", "gpt_neo", "t5", "phimoe"])
def test_a_padded_batch_gives_the_tokens_of_its_prompts_one_by_one(name, beams):
    """Padding a short prompt on the right would change the text that follows it."""
    right = one_by_one(load(name), PROMPTS, 8, beams)
    for decoding in LOOPS.values():
        converted = ConvertedModel(load(name), decoding, CALIBRATION)
        assert as_one_batch(converted, PROMPTS, 8, beams) == right
        assert as_one_batch(converted, PROMPTS, 8, beams, prefilled=True) == right


@pytest.mark.hub
@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.slow
def test_trained_models_give_the_tokens_of_transformers_in_a_padded_batch(name):
    prompts, model = AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"], load(name)
    right = one_by_one(model, prompts, 4)
    for decoding in LOOPS.values():
        assert as_one_batch(ConvertedModel(model, decoding, prompts[0]), prompts, 4) == right


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "beams"), [("mistral", 1), ("gpt_neo", 4), ("t5", 4)])
def test_compiled_and_graphed_decoding_gives_the_same_tokens_and_never_waits(name, beams):
    right = one_by_one(load(name, device="cuda"), PROMPTS, 8, beams)
    decoding = decoding_of("compile-fp32", torch.device("cuda"))
    converted = ConvertedModel(load(name, device="cuda"), decoding, CALIBRATION)
    assert as_one_batch(converted, PROMPTS, 8, beams, device="cuda") == right
    assert as_one_batch(converted, PROMPTS, 8, beams, prefilled=True, device="cuda") == right
    loop = converted.loop(4, Lengths(prompt_tokens=9, new_tokens=8, beams=beams))
    ones = torch.ones(4, 9, dtype=torch.int64, device="cuda")
    run = loop.request(ones, ones[:, 0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(8, lambda _: None)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.quick
def test_a_token_that_ends_the_text_neither_stops_it_nor_is_suppressed(loop):
    """A loop that stops early would be credited with tokens that it never generated."""
    (right,) = one_by_one(model := load("gpt2"), PROMPTS[:1], 8)
    model.generation_config.eos_token_id = model.config.eos_token_id = right[1]
    model.generation_config.repetition_penalty = 5.0
    assert as_one_batch(ConvertedModel(model, LOOPS[loop], CALIBRATION), PROMPTS[:1], 8) == [right]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.quick
def test_losses_through_the_cache_are_those_of_whole_windows(loop, beams):
    windows = torch.randint(300, (3, 20), generator=torch.Generator().manual_seed(0))
    logits = (model := load("gpt_neo"))(windows).logits[:, :-1]
    right = nn.functional.cross_entropy(logits.transpose(1, 2), windows[:, 1:], reduction="none")
    lengths = Lengths(prompt_tokens=10, new_tokens=10, beams=beams)
    made = ConvertedModel(model, LOOPS[loop], CALIBRATION).loop(2, lengths)
    scores = scoring.force_windows(made, windows, 2, 1, 300)
    assert scores.losses.tolist() == pytest.approx(right.flatten().tolist(), abs=1e-4)
    assert scores.guesses.tolist() == logits.argmax(2).flatten().tolist()
    kept = scores.logits.float().log_softmax(1)
    assert torch.allclose(kept, logits.flatten(0, 1).log_softmax(1), atol=0.01)


def test_a_large_vocabulary_keeps_the_logits_of_the_same_tokens_at_any_batch_size():
    windows = torch.randint(300, (3, 20), generator=torch.Generator().manual_seed(0))
    large = scoring.MAX_KL_LOGITS // 15
    whole = scoring.whole_windows(model := load("llama"), windows, large)
    loop = ConvertedModel(model, LOOPS["static"], CALIBRATION).loop(
        2, Lengths(prompt_tokens=1, new_tokens=19)
    )
    assert whole.logits.shape == (15, 300)
    assert torch.allclose(
        scoring.force_windows(loop, windows, 2, 1, large).logits, whole.logits, atol=0.01
    )


def test_a_forward_pass_that_looks_ahead_does_not_score_whole_windows():
    windows = torch.randint(300, (1, 20), generator=torch.Generator().manual_seed(0))
    loop = GenerateLoop(model := load("llama"))
    assert scoring.scores_whole_windows(model, loop, windows, 300)

    def looking_ahead(input_ids, **options):
        return model(input_ids, attention_mask=torch.zeros(1, 1, 9, 9), **options)

    assert not scoring.scores_whole_windows(looking_ahead, loop, windows, 300)


@pytest.mark.parametrize(("name", "beams"), [("llama", 1), ("t5", 1), ("t5", 2)])
def test_prompts_in_buckets_give_the_tokens_of_their_own_lengths(name, beams):
    widths = []

    def replay(step):
        return lambda: widths.append(getattr(step, "args", None)) or step()

    converted = ConvertedModel(load(name), Decoding(loads="fp32", replay=replay), CALIBRATION)
    loop = converted.loop(1, Lengths(prompt_tokens=9, new_tokens=4, beams=beams), buckets=[4, 9])
    found = [
        loop.request(*padded([each], "cpu"))(4, lambda _: None)[0].tolist() for each in PROMPTS
    ]
    assert found == one_by_one(load(name), PROMPTS, 4, beams)
    assert widths[::4] == [(9,), (4,), (9,), (9,)]


@pytest.mark.parametrize("name", ["bloom", "bart"])
def test_a_model_that_the_static_cache_does_not_know_is_quantized_inside_generate(name):
    with pytest.raises(Unavailable, match="static cache"):
        ConvertedModel(load(name), LOOPS["static"], CALIBRATION)
    converted = ConvertedModel(
        load(name), decoding_of("dynamic-int8", torch.device("cpu")), CALIBRATION
    )
    assert (converted.ran["loop"], converted.ran["quantized_share"]) == ("generate", 1)
    assert [len(each) for each in as_one_batch(converted, PROMPTS, 3)] == [3] * 4


def test_attention_with_a_term_that_the_static_cache_lacks_stays_inside_generate():
    with pytest.raises(Unavailable, match="attention, which takes softcap"):
        ConvertedModel(load("gemma2"), LOOPS["static"], CALIBRATION)
    either = replace(decoding_of("dynamic-int8", torch.device("cpu")), convert=None)
    converted = ConvertedModel(load("gemma2"), either, CALIBRATION)
    assert converted.ran["loop"] == "generate"
    assert as_one_batch(converted, PROMPTS, 8) == one_by_one(load("gemma2"), PROMPTS, 8)


def test_a_recurrent_model_generates_but_cannot_decode_alone():
    converted = ConvertedModel(load("mamba"), LOOPS["generate"], CALIBRATION)
    assert len(as_one_batch(converted, PROMPTS[:1], 3)[0]) == 3
    with pytest.raises(Unavailable, match="leave out --phase"):
        as_one_batch(converted, PROMPTS[:1], 3, prefilled=True)


def test_attention_with_a_window_is_credited_with_that_much_work_only():
    lengths = Lengths(prompt_tokens=32, new_tokens=4)
    full, windowed = (
        ConvertedModel(load(n), LOOPS["static"], CALIBRATION) for n in ("llama", "mistral")
    )
    read = [
        e.inspection.bytes_per_step(1, lengths, e.weight_sizes, 2**30) for e in (full, windowed)
    ]
    assert read[0] - read[1] == (34 - 5) * 2 * 2 * 32 * 4
    flops = [each.inspection.prefill_flops(1, lengths) for each in (full, windowed)]
    assert flops[0] - flops[1] == 2 * 2 * 27 * 27 * 64


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_random_weights_are_the_same_in_every_precision(name):
    pairs = zip(load(name).parameters(), load(name, torch.bfloat16).parameters(), strict=True)
    assert all(torch.allclose(full, half.float(), rtol=0.01, atol=1e-6) for full, half in pairs)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("t5", 60_506_624),
        ("gptneo", 125_198_592),
        ("gpt2", 124_439_808),
        ("llama2-7b", 6_738_415_616),
        ("llama3-1b", 1_235_814_400),
    ],
)
def test_built_in_settings_give_the_published_parameter_counts(name, published):
    model = registry.find_model(name)[1].language(ModelRequest(name=name))
    config = AutoConfig.for_model(**model.config)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        assert kind.from_config(config).num_parameters() == published


def test_the_work_of_a_request_is_that_which_pytorch_counts():
    model, lengths = load("llama"), Lengths(prompt_tokens=32, new_tokens=8)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(3, 32, dtype=torch.int64), logits_to_keep=1)
    converted = ConvertedModel(model, LOOPS["generate"], CALIBRATION)
    # PyTorch also counts the half of attention that a causal model may skip.
    skipped = 3 * 2 * 2 * 32 * 32 * 64
    flops = converted.inspection.prefill_flops(3, lengths)
    assert flops == pytest.approx(counter.get_total_flops() - skipped, rel=1e-3)
    weights = sum(each.weight.nbytes for each in model.modules() if isinstance(each, nn.Linear))
    cache = 3 * (32 + 4) * 2 * 2 * 32 * 4
    assert (
        converted.inspection.bytes_per_step(3, lengths, converted.weight_sizes, 2**30)
        == weights + cache
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kv_heads", "width", "capacity", "window", "extras"),
    [(2, 128, 2100, NO_WINDOW, False), (6, 80, 300, 100, True)],
)
def test_attention_to_the_cache_is_plain_attention_to_the_part_in_use(
    device, kv_heads, width, capacity, window, extras
):
    torch.manual_seed(0)
    query, (keys, values) = torch.randn(3, 6, width), torch.randn(2, 3, kv_heads, capacity, width)
    last = torch.tensor([0, capacity // 2, capacity - 1])
    owners = torch.randint(3, (3, capacity), dtype=torch.int32) if extras else None
    bias = torch.randn(6, capacity) if extras else None
    given = (e if e is None else e.to(device) for e in (query, keys, values, last, owners, bias))
    found = attend_to_cache(*given, 0.1, window).cpu()
    for row, end in enumerate(last.tolist()):
        seen = torch.arange(max(end + 1 - window, 0), end + 1)
        held = owners[row, seen] if extras else torch.full_like(seen, row)
        key, value = (e[held, :, seen].repeat_interleave(6 // kv_heads, 1) for e in (keys, values))
        scores = torch.einsum("hd,thd->ht", query[row], key) * 0.1
        scores += bias[:, end - seen] if extras else 0
        right = torch.einsum("ht,thd->hd", scores.softmax(1), value)
        assert torch.allclose(found[row], right, atol=1e-4)


def test_dynamic_int8_tolerates_a_large_channel_and_a_large_token():
    torch.manual_seed(0)
    linear, rows = nn.Linear(128, 64), torch.randn(4, 128)
    rows[:, 5] *= 500
    linear.weight[:, 5] /= 500
    layer = DynamicLinear(Layer(linear=linear, input_sizes=rows.abs().mean(0), is_output=False))
    rows[0] *= 1000
    for some in (rows, rows[1:2]):
        assert ((layer(some) - linear(some)).norm(dim=1) < 0.03 * linear(some).norm(dim=1)).all()
