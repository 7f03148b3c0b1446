"""Check that each FP32 variant gives the greedy tokens of Transformers' `generate`."""

import torch
from transformers import AutoTokenizer

from benchmarks.harness import device_parser, finish
from photofinish import registry
from photofinish.scenarios.generation.conversion import ConvertedModel
from photofinish.scenarios.generation.variants import decoding_of
from tests.language import TEXTS, TRAINED, as_one_batch, load, one_by_one

TOKENS = 32


def main() -> None:
    device = device_parser(__doc__).parse_args().device
    variants = [v for b, v in registry.variants().values() if b.decoding and v.precision == "fp32"]
    lines = []
    for name in TRAINED:
        prompts = AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
        right = one_by_one(load(name, device=device), prompts, TOKENS)
        for variant in variants:
            decoding = decoding_of(variant.name, torch.device(device))
            converted = ConvertedModel(load(name, device=device), decoding, prompts[0])
            alone = as_one_batch(converted, prompts[:1], TOKENS, device=device) == right[:1]
            padded = as_one_batch(converted, prompts, TOKENS, device=device) == right
            lines.append([name, variant.name, alone, padded, alone and padded])
    finish(["model", "variant", "alone", "in a padded batch"], lines)


if __name__ == "__main__":
    with torch.no_grad():
        main()
