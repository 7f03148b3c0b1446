"""Score SmolLM2-135M with 4-bit weights, rounded by GPTQ and to the nearest level.

GPTQ calibrates on the model's own text, and may have at most 0.7 of plain rounding's KL divergence.
"""

import functools
from collections import Counter
from pathlib import Path

import torch
from photofinish.backends._quant.weight_only import to_weight_only
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import device_parser, finish
from photofinish import Decoding
from photofinish.loading import texts
from photofinish.scenarios.generation import scoring
from photofinish.scenarios.generation.conversion import ConvertedModel
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.quality import kl_score

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW, MAX_SHARE = 8, 256, 0.7


@torch.no_grad()
def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("text", type=Path, help="a text file to score")
    args, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(MODEL)
    tokens = texts.tokenize(args.text.read_text("utf-8"), tokenizer)[: WINDOWS * WINDOW]
    windows = torch.tensor(tokens, device=args.device).view(-1, WINDOW)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, MODEL)
    right = scoring.whole_windows(
        load(dtype=torch.float32).to(args.device), windows, len(tokenizer)
    )
    convert = functools.partial(to_weight_only, precision="int4", counts=Counter())
    openings, lines = texts.tokenize(texts.CALIBRATION, tokenizer)[:32], []
    for name, text in (("nearest", None), ("GPTQ", [])):
        model = load(dtype=torch.bfloat16).to(args.device)
        converted = ConvertedModel(model, Decoding(loads="bf16", convert=convert), openings, text)
        loop = converted.loop(WINDOWS, Lengths(prompt_tokens=1, new_tokens=WINDOW - 1))
        scores = scoring.force_windows(loop, windows, WINDOWS, 1, len(tokenizer))
        rise = (scores.losses - right.losses).mean().exp() - 1
        lines.append(
            [name, f"{rise:+.1%}", kl_score(right.logits.numpy(), scores.logits.numpy()).value]
        )
        print(*lines[-1], flush=True)
    met = lines[1][2] <= MAX_SHARE * lines[0][2]
    finish(["rounding", "perplexity", "KL divergence"], [[*line, met] for line in lines])


if __name__ == "__main__":
    main()
