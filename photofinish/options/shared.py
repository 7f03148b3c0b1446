"""The options that several commands take. A scenario's own are in its `scenario.py`."""

import argparse
from pathlib import Path

from photofinish.errors import InputError
from photofinish.options import values
from photofinish.options.option import Option, option, switch
from photofinish.request import MAX_BATCH_SIZE

# The help lists these first, where a command takes them.
COMMON = ("--data", "--backends", "--batch-sizes", "--device", "--out", "--export")
TOKEN_COUNTS = values.wholes(1, values.MAX_TOKENS)

VERBOSE = switch("--verbose", "show the workers' output and tracebacks")
TRUST = (
    switch("--allow-pickle", "load pickles, which can run any code"),
    switch("--trust-remote-code", "run code that a Hub model brings"),
)
MACHINE = (
    option(
        "--device",
        "auto, cpu, cuda, cuda:N, or a GPU and the CPU as in cuda,cpu",
        dest="devices",
        type=values.devices,
        metavar="DEVICE",
    ),
    option(
        "--threads",
        "threads for every runtime (default: the usable physical cores)",
        type=values.whole(1, 4096),
        metavar="N",
    ),
    VERBOSE,
)
MODEL = (
    switch("--random-weights", "download no weights; quality is then not checked"),
    option("--tokenizer", "the tokenizer of a model that brings none", metavar="ID|FOLDER"),
    *TRUST,
)
DATA = (
    option(
        "--data", "a folder, table, array file or text; imagenette or imdb", metavar="PATH|NAME"
    ),
    option(
        "--encoding", "the data's encoding (default: utf-8)", type=values.encoding, metavar="NAME"
    ),
)
LABELS = (
    option("--text-column --image-column", "a table's column of texts or images", metavar="NAME"),
    option("--label-column", "a table's column of labels", metavar="NAME"),
    option(
        "--label-map",
        "which of the model's classes each label means",
        type=values.label_map,
        metavar="A=0,B=1|FILE",
    ),
)
INPUTS = (
    option(
        "--input-shape",
        "the shape of one example, or its number of tokens",
        type=values.wholes(1, MAX_BATCH_SIZE),
        metavar="C,H,W",
    ),
    option(
        "--input",
        "one of several inputs, as in ids=128:int64:30000; NAME=VALUE sets an ONNX scalar",
        dest="inputs",
        action="append",
        metavar="NAME=SHAPE[:TYPE[:BOUND]]",
    ),
    option(
        "--outputs",
        "whether the outputs are class scores or plain values",
        choices=["classes", "values"],
    ),
)
CLASSIFIER = (
    option("--weights", "a safetensors file or a state dict to load", metavar="FILE"),
    option(
        "--scores-output",
        "which output holds the class scores, counted from 0",
        type=values.whole(0, 999),
        metavar="N",
    ),
    option("--mean", "the mean of pixels from 0 to 1", type=values.reals(-1e6), metavar="R,G,B"),
    option("--std", "their standard deviation", type=values.reals(1e-6), metavar="R,G,B"),
    option(
        "--crop-share",
        "the share of a resized image's side that is kept",
        type=values.real(0.1, 1),
        metavar="X",
    ),
)
STEPS = option(
    "--steps",
    "make a call this many steps of a diffusion model (default: one prediction)",
    type=values.whole(1, 1000),
    metavar="N",
)
EXAMPLES = option(
    "--examples",
    "how many examples to use (default: 512, or 8 windows of a text)",
    type=values.examples,
    metavar="N|all",
)
CANDIDATE = option(
    "--candidate",
    "race a file of your own: ONNX, OpenVINO, TorchScript, .pt2 or GGUF; may be repeated",
    dest="candidates",
    action="append",
    metavar="FILE",
)
FORCE = switch("--force", "also run rows that are estimated not to fit in memory")
TIMING = (
    option(
        "--backends", "variants, wildcards such as onnx-*, or all", type=values.words, metavar="A,B"
    ),
    option(
        "--time-budget",
        "give the best answer that fits in this time, and say what was left out",
        type=values.real(0.001, 1e7),
        metavar="SECONDS",
    ),
    switch("--thorough", "give every row many rounds and all examples, and finals a fixed size"),
    option(
        "--rounds",
        "the least number of rounds for a row (default: 4)",
        dest="min_rounds",
        type=values.whole(1, 10_000),
        metavar="N",
    ),
    option(
        "--warmup",
        "calls before timing (default: until the times settle)",
        type=values.whole(0, 10**6),
        metavar="N",
    ),
    option("--iterations", "timed calls for each row", type=values.whole(1, 10**6), metavar="N"),
    option(
        "--final-pairs",
        "pairs of workers in a final, or 0 for no finals (default: until it is settled)",
        type=values.pairs,
        metavar="N",
    ),
    option(
        "--timeout",
        "the time limit for each step of a row (default: 600)",
        dest="timeout_s",
        type=values.real(0.001, 1e6),
        metavar="SECONDS",
    ),
    option("--profile", "write each row's trace and top operators here", type=Path, metavar="DIR"),
)
RESULT_FILE = (
    option("--out", "the result file (default: a new one in results/)", type=Path, metavar="FILE"),
    switch("--resume", "finish the rows of --out, or of the newest run", exclusive="existing"),
    switch("--overwrite", "replace the file at --out", exclusive="existing"),
)
LENGTHS = (
    option("--prompt-tokens", "prompt lengths (default: 128)", type=TOKEN_COUNTS, metavar="N,N"),
    option("--new-tokens", "tokens to generate (default: 128)", type=TOKEN_COUNTS, metavar="N,N"),
    option(
        "--beams", "beams to search (default: 1, greedy)", type=values.whole(1, 64), metavar="N"
    ),
)
# `run` generates text with a language model, so it takes these as `generate` does.
GENERATION = (
    *LENGTHS,
    option("--prompts", "time your own prompts: JSONL of texts or chat messages", metavar="FILE"),
    option(
        "--phase",
        "time both phases, or one alone",
        type=str.lower,
        choices=["both", "prefill", "decode"],
    ),
    option(
        "--baseline",
        "the baseline (default: FP32 if it fits)",
        type=str.lower,
        choices=["eager-fp32", "eager-fp16", "eager-bf16"],
    ),
)
CALIBRATION_DATA = option("--calibration-data", "examples to calibrate 8 bits on", metavar="PATH")
FORWARD_PASS = (
    option(
        "--calibration-method",
        "min-max, percentile or entropy (default: the best of them)",
        dest="calibration_methods",
        type=values.methods,
        metavar="A,B",
    ),
    option(
        "--prune",
        "add rows with this share of the weights pruned, such as 0.2",
        type=values.real(0.001, 0.99),
        metavar="SHARE",
    ),
    option(
        "--prune-method",
        "zero single weights (the default), or remove channels",
        type=str.lower,
        choices=["unstructured", "structured"],
    ),
    switch("--include-transfers", "also time the copies to and from the GPU"),
)
PRICE = option(
    "--price-per-hour",
    "add the cost of a million inferences at this price",
    type=values.prices,
    metavar="X|NAME=X,...",
)
RATE = option(
    "--rate",
    "say how many machines this many requests a second need",
    type=values.real(1e-6, 1e12),
    metavar="R",
)
F1_LIMIT = option(
    "--max-f1-drop", "the F1 that may be lost (default: 0.01)", type=values.real(0, 1), metavar="X"
)
LIMITS = (
    option(
        "--max-metric-drop",
        "what the deciding metric may lose (default: the metric's own limit)",
        type=values.real(0, 1e9),
        metavar="X",
    ),
    option(
        "--min-agreement",
        "the share of predictions that must be the baseline's (default without labels: 0.99)",
        type=values.real(0, 1),
        metavar="X",
    ),
    option(
        "--min-cosine",
        "the least cosine similarity with the baseline (default without classes: 0.99)",
        type=values.real(-1, 1),
        metavar="X",
    ),
    option(
        "--max-output-error",
        "the largest output error (default without classes: 0.1)",
        type=values.real(0, 1e3),
        metavar="X",
    ),
    option(
        "--max-perplexity-rise",
        "the share by which perplexity may rise (default: 0.02)",
        type=values.real(0, 1e3),
        metavar="SHARE",
    ),
    option(
        "--max-kl",
        "a language model's largest KL divergence from the baseline (default: 0.02)",
        type=values.real(0, 1e3),
        metavar="NATS",
    ),
)


def batch_sizes(default: tuple[int, ...]) -> Option:
    about = f"batch sizes, or auto to search for them (default: {','.join(map(str, default))})"
    return option("--batch-sizes", about, type=values.sizes, metavar="N,N|auto")


def check_candidates(args: argparse.Namespace) -> None:
    names = [Path(each).name for each in args.candidates or ()]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two candidates are called {twice}, which names their rows; rename one")
    if names and len(set(args.models)) > 1:
        raise InputError("a --candidate is checked against one model; name only that one")
