"""The command line's grammar. `docs/cli.md` describes it."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from photofinish import __version__
from photofinish.errors import InputError
from photofinish.estimation.gpus import GPUS
from photofinish.interfaces import CALIBRATION_METHODS
from photofinish.options import values
from photofinish.processes import torchrun
from photofinish.request import (
    MADE_UP,
    MAX_BATCH_SIZE,
    MAX_PROCESSES,
    MAX_WORKERS,
    STRATEGIES,
    Request,
    check_example,
)
from photofinish.results.schema import Limits
from photofinish.scenarios.copyout.layouts import DTYPES
from photofinish.scenarios.training.recipes import ESTIMATED, PRECISIONS, PURE

if TYPE_CHECKING:
    from photofinish.measure.paired_group import MeasureOptions

Settings = TypeVar("Settings")
BASELINES = ["eager-fp32", "eager-fp16", "eager-bf16"]
TOKENS = values.wholes(1, values.MAX_TOKENS)


class _Raising(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(re.sub(r"--([a-z0-9-]+)", lambda flag: flag[1].replace("-", "_"), message))


def from_keywords(
    command: str, subjects: Sequence[str], options: Mapping[str, Any]
) -> argparse.Namespace:
    """Python's keywords go through the command line's grammar, so both take and refuse the same."""
    words = []
    for key, value in options.items():
        flag = "--input" if key == "inputs" else f"--{key.replace('_', '-')}"
        if value is None or isinstance(value, bool):
            words += [flag] if value else []
        elif flag == "--input" and not isinstance(value, str):
            words += [f"{flag}={each}" for each in value]
        elif isinstance(value, Mapping):
            words.append(f"{flag}={json.dumps({str(k): v for k, v in value.items()}, default=str)}")
        else:
            several = isinstance(value, Iterable) and not isinstance(value, str)
            words.append(f"{flag}={','.join(map(str, value)) if several else value}")
    return parser(_Raising).parse_args([command, *words, *(["--", *subjects] if subjects else [])])


@functools.cache
def keywords(command: str) -> frozenset[str]:
    """Those that `from_keywords` takes."""
    flags = parser(_Raising).parse_args([command, "MODEL"]).flags
    return frozenset(flag[2:].replace("-", "_") for flag in flags if flag.startswith("--"))


def applied(defaults: Settings, args: argparse.Namespace) -> Settings:
    """A dataclass of settings, with those of its fields that the command line gives."""
    fields: Any = defaults
    given = {field.name: vars(args).get(field.name) for field in dataclasses.fields(fields)}
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}
    return dataclasses.replace(fields, **given)


def request_of(args: argparse.Namespace) -> Request:
    given, command = vars(args), args.command
    if not args.models and command != "copyout":
        raise InputError("name a model to measure; `photofinish list` shows some")
    if given.get("prune_method") and args.prune is None:
        raise InputError("--prune-method needs the share of weights to take out: --prune 0.2")
    if given.get("weights") and (args.random_weights or len(set(args.models)) > 1):
        raise InputError("--weights are for one model, and not for --random-weights; leave one out")
    if given.get("profile") and args.profile.is_file():
        raise InputError(f"{args.profile} is a file; give --profile a folder")
    if command == "train" and args.strategies and not (args.processes or torchrun.world_size()):
        raise InputError("--strategy needs the numbers of processes; add --processes 1,2")
    check_example("--input-shape", given.get("input_shape") or ())
    check_example("--image-size", (3, *[max(given.get("image_size") or [1])] * 2))
    names = {"generate": "generation", "train": "training", "copyout": "copyout"}
    scenario = "training" if given.get("train") else names.get(command, "inference")
    request = applied(Request(models=(), scenario=scenario), args)
    return dataclasses.replace(request, models=request.models or (MADE_UP,))


def measure_options_of(args: argparse.Namespace) -> MeasureOptions:
    from photofinish.measure.paired_group import MeasureOptions

    return applied(MeasureOptions(typed_limits=Limits().with_options(vars(args)).typed), args)


@functools.cache
def parser(
    kind: type[argparse.ArgumentParser] = argparse.ArgumentParser,
) -> argparse.ArgumentParser:
    top = kind(
        prog="photofinish",
        description="Find the fastest way to run a model that still gives the right answers.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"photofinish {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        made.set_defaults(flags=made._option_string_actions)
        if kind is not _Raising and name in ("run", "generate", "train", "copyout"):
            _sweep_options(made, files=name == "run")
        return made

    _run_options(command("run", "measure models on several backends and batch sizes"))
    _run_options(command("generate", "measure language models' prefill and decode"))
    _train_options(command("train", "measure a training step, and say what holds it back"))
    _copyout_options(command("copyout", "measure FSDP's copy-out after an all-gather"))
    _estimate_options(command("estimate", "predict memory and time, with no GPU"))
    _report_options(command("report", "turn result files into markdown, HTML or CSV"))
    _pick_options(command("pick", "choose the best row within limits, and export it"))
    _compare_options(command("compare", "flag what got worse between two result files"))
    command("list", "show the models and variants")
    command("doctor", "show what can run on this machine, and why the rest cannot")
    return top


def _sweep_options(command: argparse.ArgumentParser, files: bool) -> None:
    add = command.add_argument_group("sweeps").add_argument
    if files:
        add("--config", type=Path, metavar="FILE", help="a sweep file, in place of MODEL")
        add("--only", metavar="PATTERN", help="its entries with such a model or `out`")
    add("--dry-run", action="store_true", help="list the rows, and measure nothing")
    add("--ray", metavar="ADDRESS|local", help="spread the rows over a Ray cluster")


def _place_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("models", nargs="*", metavar="MODEL", help="see `photofinish list`")
    add(
        "--device",
        dest="devices",
        type=values.devices,
        metavar="DEVICE",
        help="auto, cpu, cuda[:N] or cuda,cpu",
    )
    _trust_options(command)
    add(
        "--threads",
        type=values.whole(1, 4096),
        metavar="N",
        help="default: the usable physical cores",
    )
    add("--verbose", action="store_true", help="show the workers' output and tracebacks")


def _model_options(command: argparse.ArgumentParser) -> None:
    _place_options(command)
    add = command.add_argument
    add("--data", metavar="PATH|NAME", help="a folder, table, .npz or text; imagenette or imdb")
    add("--encoding", type=values.encoding, metavar="NAME", help="of the data; default: utf-8")
    add("--text-column", "--image-column", metavar="NAME", help="a table's texts or images")
    add("--label-column", metavar="NAME", help="a table's column of labels")
    add("--label-map", type=values.label_map, metavar="A=0,B=1|FILE", help="from labels to classes")
    add(
        "--input-shape",
        type=values.wholes(1, MAX_BATCH_SIZE),
        metavar="C,H,W",
        help="one input's shape, or its tokens",
    )
    add(
        "--input",
        dest="inputs",
        action="append",
        metavar="NAME=SHAPE[:TYPE[:BOUND]]",
        help="one per input, as in ids=128:int64:30000; NAME=VALUE sets an ONNX scalar",
    )
    add("--outputs", choices=["classes", "values"], help="judge by predictions or by cosine")
    add("--tokenizer", metavar="ID|FOLDER", help="for a model that brings none")
    add("--random-weights", action="store_true", help="download nothing; F1 is not measured")


def _length_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--prompt-tokens", type=TOKENS, metavar="N,N", help="for generation; default: 128")
    add("--new-tokens", type=TOKENS, metavar="N,N", help="for generation; default: 128")
    add("--beams", type=values.whole(1, 64), metavar="N", help="for generation; default: 1, greedy")


def _run_options(run: argparse.ArgumentParser) -> None:
    _measuring_options(run)
    _length_options(run)
    add = run.add_argument
    add("--calibration-data", metavar="PATH", help="examples for INT8 calibration")
    add(
        "--calibration-method",
        dest="calibration_methods",
        type=values.methods,
        metavar="A,B",
        help=f"default: the best of {', '.join(CALIBRATION_METHODS)}",
    )
    add("--prune", type=values.real(0.001, 0.99), metavar="SHARE", help="add pruned rows; e.g. 0.2")
    add("--prune-method", type=str.lower, choices=["unstructured", "structured"])
    add("--phase", type=str.lower, choices=["both", "prefill", "decode"], help="or one alone")
    add("--baseline", type=str.lower, choices=BASELINES, help="for generation; FP32 if it fits")
    add("--include-transfers", action="store_true", help="also time copies to and from the GPU")
    _limit_options(run)


def _measuring_options(run: argparse.ArgumentParser) -> None:
    _model_options(run)
    add = run.add_argument
    add(
        "--batch-sizes",
        type=values.sizes,
        metavar="N,N|auto",
        help="default: 1,16,32,64; in training 8,32",
    )
    add(
        "--examples",
        type=values.examples,
        metavar="N|all",
        help="default: 512, or 8 windows of text",
    )
    add(
        "--scores-output",
        type=values.whole(0, 999),
        metavar="N",
        help="which output, counted from 0",
    )
    add("--mean", type=values.reals(-1e6), metavar="R,G,B", help="of pixels from 0 to 1")
    add("--std", type=values.reals(1e-6), metavar="R,G,B", help="of pixels from 0 to 1")
    add("--crop-share", type=values.real(0.1, 1), metavar="X", help="of a resized image's side")
    add("--weights", metavar="FILE", help="safetensors or a state dict")
    add("--force", action="store_true", help="also run rows that are estimated not to fit")
    _timing_options(run)


def _timing_options(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("--backends", type=values.words, metavar="A,B", help="variants, wildcards or `all`")
    add(
        "--rounds",
        dest="min_rounds",
        type=values.whole(1, 10_000),
        metavar="N",
        help="at least; default: 5",
    )
    add(
        "--warmup",
        type=values.whole(0, 10**6),
        metavar="N",
        help="calls; default: until times settle",
    )
    add("--iterations", type=values.whole(1, 10**6), metavar="N", help="timed calls for each row")
    add("--profile", type=Path, metavar="DIR", help="write each row's trace and top operators")
    add(
        "--final-pairs", type=values.pairs, metavar="N", help="per final, or 0 for none; default: 5"
    )
    add(
        "--timeout",
        dest="timeout_s",
        type=values.real(0.001, 1e6),
        metavar="SECONDS",
        help="for each step of a row; default: 600",
    )
    add("--out", type=Path, metavar="FILE", help="default: a new file under results/")
    existing = run.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="finish --out or the newest run")
    existing.add_argument("--overwrite", action="store_true", help="replace --out")


def _train_options(train: argparse.ArgumentParser) -> None:
    _measuring_options(train)
    add = train.add_argument
    known = values.among([*PRECISIONS, "mixed", *PURE])
    add("--precisions", type=known, metavar="A,B", help="fp32, tf32; fp16 and bf16 are autocast")
    add("--workers", type=values.wholes(0, MAX_WORKERS), metavar="N,N", help="of the DataLoader")
    _step_options(train, several=False)
    _switch(train, "--compile", "torch.compile")
    add("--epoch-samples", type=values.whole(1, 10**12), metavar="N", help="default: the data's")
    add("--no-advice", dest="advice", action="store_false", help="diagnose, but try no remedy")
    counts = values.wholes(1, MAX_PROCESSES)
    add("--processes", type=counts, metavar="N,N", help="that train together, each on a batch")
    _strategy_option(train, "ddp")


def _strategy_option(command: argparse.ArgumentParser, usual: str) -> None:
    command.add_argument(
        "--strategy",
        dest="strategies",
        type=values.among(STRATEGIES),
        metavar="A,B",
        help=f"of {', '.join(STRATEGIES)}; default: {usual}",
    )


def _copyout_options(copyout: argparse.ArgumentParser) -> None:
    _place_options(copyout)
    add = copyout.add_argument
    counts, ranks = values.wholes(1, 4096), values.wholes(1, 65536)
    add("--params", dest="parameters", type=counts, metavar="N,N", help="default: 3,9,50,54,150")
    add("--world-sizes", type=ranks, metavar="N,N", help="simulated; default: 8,128,1024")
    add("--dtypes", type=values.among(DTYPES), metavar="A,B", help="default: bf16,mixed")
    add("--totals-gb", type=values.reals(1e-6, 64), metavar="X,X", help="default: 0.035 to 2.25")
    _timing_options(copyout)


def _estimate_options(estimate: argparse.ArgumentParser) -> None:
    _model_options(estimate)
    _length_options(estimate)
    add = estimate.add_argument
    add("--train", action="store_true", help="a training step; default: inference or generation")
    add(
        "--batch-sizes",
        type=values.wholes(1, MAX_BATCH_SIZE),
        metavar="N,N",
        help="as for run or train",
    )
    add("--precisions", type=values.among(ESTIMATED), metavar="A,B", help=", ".join(ESTIMATED))
    _step_options(estimate, several=True)
    add("--gpu", metavar="NAME", help=f"mark what fits: {', '.join(GPUS)}")
    add("--memory-gb", type=values.real(0.001, 1e6), metavar="X", help="likewise, for any device")
    add(
        "--world-sizes",
        "--world-size",
        type=values.wholes(1, 2**20),
        metavar="N,N",
        help="GPUs that train together",
    )
    _strategy_option(estimate, "both")
    add("--time-operators", action="store_true", help="also time each operator on this machine")
    add("--out", type=Path, metavar="FILE", help="also write a result file")
    add("--overwrite", action="store_true", help="replace --out")


def _step_options(command: argparse.ArgumentParser, several: bool) -> None:
    def add(*flags: str, kind: Callable[[str], tuple[Any, ...]], metavar: str, **more: Any) -> None:
        metavar = f"{metavar},{metavar}" if several else metavar
        command.add_argument(
            *flags, type=kind if several else values.single(kind), metavar=metavar, **more
        )

    add("--seq-len", kind=TOKENS, metavar="N", help="tokens in an example; default: 128")
    add("--image-size", kind=values.wholes(1, 16384), metavar="N", help="an image's side")
    add(
        "--optimizer",
        "--optimizers",
        dest="optimizers",
        kind=values.listed,
        metavar="NAME",
        help="of torch.optim, or file.py:function; default: adamw",
    )
    command.add_argument("--loss", metavar="NAME", help="cross-entropy, mse or file.py:function")
    command.add_argument(
        "--learning-rate", type=values.real(0, 1e9), metavar="X", help="default: 0.0001"
    )
    _switch(command, "--checkpointing", "activation checkpointing")
    _switch(command, "--fused", "the fused optimizer")
    _switch(command, "--channels-last", "channels-last convolutions")


def _switch(command: argparse.ArgumentParser, flag: str, about: str) -> None:
    command.add_argument(
        flag, type=values.positions, nargs="?", const=(True,), metavar="off,on", help=about
    )


def _report_options(report: argparse.ArgumentParser) -> None:
    add = report.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="default: the newest run")
    add("--format", type=str.lower, choices=["markdown", "html", "csv"], help="default: by --out")
    add(
        "--price-per-hour",
        type=values.prices,
        metavar="X|NAME=X,...",
        help="adds the cost of a million",
    )
    _limit_options(report)
    where = report.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    where.add_argument("--update", type=Path, metavar="README", help="rewrite its results")


def _pick_options(pick: argparse.ArgumentParser) -> None:
    add = pick.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="default: the newest run")
    add(
        "--objective",
        type=str.lower,
        choices=["latency", "throughput"],
        help="default: latency, or in training throughput",
    )
    add("--model", metavar="NAME", help="where the file has several")
    add("--machine", metavar="ID", help="likewise, such as m2")
    add(
        "--scenario",
        type=str.lower,
        choices=["inference", "generation", "training"],
        help="likewise",
    )
    add("--batch-size", type=values.whole(1, MAX_BATCH_SIZE), metavar="N", help="default: any")
    add("--device", type=str.lower, metavar="DEVICE", help="default: any")
    for flag in ("--prompt-tokens", "--new-tokens", "--beams"):
        add(
            flag,
            type=values.whole(1, values.MAX_TOKENS),
            metavar="N",
            help="where the file has several",
        )
    add("--phase", type=str.lower, choices=["both", "prefill", "decode"], help="likewise")
    add("--backends", type=values.words, metavar="A,B", help="variants or wildcards that may win")
    add("--max-latency-ms", type=values.real(0, 1e9), metavar="X", help="the median, per batch")
    add(
        "--max-p99-ms", type=values.real(0, 1e9), metavar="X", help="the 99th percentile, per batch"
    )
    add("--max-ttft-ms", type=values.real(0, 1e9), metavar="X", help="the time to the first token")
    add(
        "--max-token-ms", type=values.real(0, 1e9), metavar="X", help="the median for a further one"
    )
    add(
        "--max-memory-mb",
        type=values.real(0, 1e9),
        metavar="X",
        help="the peak above the idle process",
    )
    _limit_options(pick)
    add("--export", type=Path, metavar="DIR", help="write the winner as a folder to deploy")
    add("--overwrite", action="store_true", help="replace an earlier export")
    add("--json", action="store_true", help="print the pick as JSON")
    _trust_options(pick)
    add("--verbose", action="store_true", help="show the workers' output and tracebacks")


def _compare_options(compare: argparse.ArgumentParser) -> None:
    add = compare.add_argument
    add("old", type=Path, metavar="OLD")
    add("new", type=Path, metavar="NEW")
    add("--fail-above", type=values.percent, default=5.0, metavar="PERCENT", help="default: 5")
    add(
        "--max-f1-drop",
        dest="f1_drop",
        type=values.real(0, 1),
        default=0.01,
        metavar="X",
        help="default: 0.01",
    )
    add(
        "--rematch",
        type=values.whole(2, 1000),
        nargs="?",
        const=8,
        metavar="PAIRS",
        help="build both again and race them, which no drift can upset; default: 8 pairs",
    )
    _trust_options(compare)
    add("--verbose", action="store_true", help="show the workers' output and tracebacks")


def _trust_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--allow-pickle", action="store_true", help="load pickles, which can run any code")
    add("--trust-remote-code", action="store_true", help="run code that a Hub model brings")


def _limit_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--max-f1-drop", type=values.real(0, 1), metavar="X", help="of a sound row; default: 0.01")
    add(
        "--min-agreement", type=values.real(0, 1), metavar="X", help="without labels; default: 0.99"
    )
    add("--min-cosine", type=values.real(-1, 1), metavar="X", help="without classes; default: 0.99")
    add("--max-output-error", type=values.real(0, 1e3), metavar="X", help="likewise; default: 0.1")
    add("--max-perplexity-rise", type=values.real(0, 1e3), metavar="SHARE", help="default: 0.02")
