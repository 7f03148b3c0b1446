"""Tiny language models of real architectures, and the tokens that Transformers gives for them."""

import importlib.util
import string

import pytest
import torch
from transformers import AutoConfig, BertTokenizer

from photofinish import LanguageModel
from photofinish.loading.language_models import load_model
from photofinish.loading.language_source import Source
from photofinish.scenarios.generation.lengths import Lengths

SIZES = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
# The weights are large enough for attention to matter, and the windows are shorter than the texts.
CAUSAL = SIZES | {"initializer_range": 0.1, "max_position_embeddings": 64, "pad_token_id": 0}
LLAMA = CAUSAL | {"intermediate_size": 96, "num_key_value_heads": 2}
TINY = {
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 5},
    "qwen2": LLAMA,
    "gpt2": CAUSAL,
    "gpt_neo": CAUSAL
    | {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 5},
    "t5": SIZES | {"d_kv": 16, "d_ff": 96, "num_layers": 2, "decoder_start_token_id": 0},
    "phimoe": LLAMA | {"sliding_window": 5, "num_local_experts": 2},
    "gemma2": LLAMA | {"head_dim": 16, "sliding_window": 5, "attn_logit_softcapping": 0.5},
    "bloom": CAUSAL,
    "mamba": SIZES,
    "bart": {"vocab_size": 300, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1},
}
CLASSES = {
    "llama": "LlamaForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_neo": "GPTNeoForCausalLM",
    "t5": "T5ForConditionalGeneration",
    "bloom": "BloomForCausalLM",
    "bart": "BartForConditionalGeneration",
}
TRAINED = [
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "EleutherAI/gpt-neo-125m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
TEXTS = ["The capital of France is", "Hello", "translate English to German: The house is small."]
CALIBRATION = list(range(3, 15))
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}a{% endif %}"
)


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"no {package}")


GENAI, LLAMA_CPP = needs("onnxruntime_genai"), needs("llama_cpp_converter")


def load(name, dtype=torch.float32, device="cpu"):
    """Load a model of `TINY` with random weights, or a checkpoint by its name."""
    config = {"model_type": name, **TINY[name]} if name in TINY else None
    model = LanguageModel(checkpoint=name, config=config)
    source = Source(model=model, folder=".", random_weights=bool(config), trust_remote_code=False)
    return load_model(source, dtype, torch.device(device), offline=False)


def folder(name, parent, **settings):
    """Save a model's configuration without weights, for use with `--random-weights`."""
    config = AutoConfig.for_model(name, architectures=[CLASSES[name]], **TINY[name] | settings)
    config.save_pretrained(parent / name)
    return str(parent / name)


def checkpoint(name, parent, dtype=torch.float32):
    """Save one of `TINY` with its weights, and with a tokenizer of single letters."""
    load(name).to(dtype).save_pretrained(parent / name)
    letter_tokenizer().save_pretrained(parent / name)
    return parent / name


def letter_tokenizer():
    letters = [prefix + each for prefix in ("", "##") for each in string.ascii_lowercase]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    words += [f"w{index}" for index in range(SIZES["vocab_size"] - len(words))]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def one_by_one(model, prompts, count, beams=1):
    """Generate with Transformers from each prompt alone, so that no padding is involved."""
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    options = {"max_new_tokens": count, "num_beams": beams, "do_sample": False}
    batches = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    return [
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, -count:].tolist()
        for ids in batches
    ]


def as_one_batch(engine, prompts, count, beams=1, prefilled=False, device="cpu"):
    """Generate twice and return the second result, which the first run must not have changed."""
    rows = [torch.tensor(prompt, device=device) for prompt in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=7)
    lengths = Lengths(prompt_tokens=ids.shape[1], new_tokens=count, beams=beams)
    given = torch.tensor([len(prompt) for prompt in prompts], device=device)
    run = engine.loop(len(prompts), lengths).request(ids, given, prefilled)
    run(count, lambda _: None)
    return run(count, lambda _: None).tolist()
