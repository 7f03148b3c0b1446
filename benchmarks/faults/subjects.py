"""A short run of each scenario, on small models that are made without a network."""

import random
import string
from collections.abc import Callable
from pathlib import Path

import transformers

from benchmarks.faults.sandbox import INFERENCE, MODEL, SHORT

LETTERS = [prefix + each for prefix in ("", "##") for each in string.ascii_lowercase]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TAGS = ("O", "B-PER", "I-PER")
Words = tuple[object, ...]


def _saved(model: transformers.PreTrainedModel, folder: Path) -> Path:
    model.save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def tagging(folder: Path) -> Words:
    config = transformers.BertConfig(**SIZES, id2label=dict(enumerate(TAGS)))
    model = _saved(transformers.BertForTokenClassification(config), folder / "tagger")
    rng = random.Random(0)
    sentences = (
        "".join(f"{rng.choice(LETTERS[:26])} {rng.choice(TAGS[:2])}\n" for _ in range(length))
        for length in range(3, 19)
    )
    (data := folder / "tags.conll").write_text("\n".join(sentences))
    return "run", model, "--data", data, "--backends=dynamic-int8", "--batch-sizes=1,4", *SHORT


def diffusion(folder: Path) -> Words:
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    network = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    network.save_pretrained(model := folder / "denoiser")
    variants = "--backends=eager-bf16", "--batch-sizes=1,2"
    return "run", model, "--steps=2", "--examples=8", *variants, *SHORT


def generation(folder: Path) -> Words:
    config = transformers.LlamaConfig(**SIZES, max_position_embeddings=64)
    model = _saved(transformers.LlamaForCausalLM(config), folder / "llama")
    lengths = "--prompt-tokens=8", "--new-tokens=4", "--batch-sizes=1,2"
    return "generate", model, "--backends=dynamic-int8,onnx-int8", *lengths, *SHORT


def training(_: Path) -> Words:
    variants = "--backends=eager-fp32+ddp2", "--workers=1", "--batch-sizes=4,8"
    return "train", MODEL, "--input-shape=8", "--no-advice", *variants, *SHORT


def copyout(_: Path) -> Words:
    cases = "--params=3,9", "--totals-gb=0.001", "--world-sizes=8", "--dtypes=mixed"
    return "copyout", "--backends=fused", *cases, *SHORT


def capacity(_: Path) -> Words:
    load = "--max-p99-ms=2000", "--trial-seconds=0.05", "--instances=1,2", "--batch-sizes=1"
    return (
        "capacity",
        MODEL,
        "--input-shape=8",
        "--backends=eager-fp32",
        *load,
        *SHORT,
        "--threads=2",
    )


def estimate(_: Path) -> Words:
    cases = "--precisions=fp32,mixed", "--batch-sizes=1,4,16"
    return "estimate", MODEL, "--input-shape=8", "--train", "--gpu=h100", *cases


SUBJECTS: dict[str, Callable[[Path], Words]] = {
    "inference": lambda _: INFERENCE,
    **{
        each.__name__: each
        for each in (tagging, diffusion, generation, training, copyout, capacity, estimate)
    },
}
