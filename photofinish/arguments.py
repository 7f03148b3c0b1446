"""The command line's grammar. `docs/cli.md` describes it."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from photofinish import __version__
from photofinish.errors import InputError
from photofinish.interfaces import CALIBRATION_METHODS
from photofinish.request import MOST_BATCH_SIZE, Request

if TYPE_CHECKING:
    from photofinish.measure.heat import Effort
    from photofinish.result_file import ResultFile

Settings = TypeVar("Settings")
BASELINES = ["eager-fp32", "eager-fp16", "eager-bf16"]
MOST_TOKENS = 2**20


class _Raising(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(re.sub(r"--([a-z0-9-]+)", lambda flag: flag[1].replace("-", "_"), message))


def from_keywords(command: str, subject: str, options: Mapping[str, Any]) -> argparse.Namespace:
    """Python's keywords go through the command line's grammar, so both take and refuse the same."""
    words = []
    for key, value in options.items():
        flag = "--input" if key == "inputs" else f"--{key.replace('_', '-')}"
        if value is None or isinstance(value, bool):
            words += [flag] if value else []
        elif key == "inputs" and not isinstance(value, str):
            words += [f"{flag}={each}" for each in value]
        elif isinstance(value, Mapping):
            words.append(f"{flag}={json.dumps({str(k): v for k, v in value.items()}, default=str)}")
        else:
            several = isinstance(value, Iterable) and not isinstance(value, str)
            words.append(f"{flag}={','.join(map(str, value)) if several else value}")
    return parser(_Raising).parse_args([command, *words, "--", subject])


def applied(defaults: Settings, args: argparse.Namespace) -> Settings:
    """A dataclass of settings, with those of its fields that the command line gives."""
    values: Any = defaults
    given = {field.name: vars(args).get(field.name) for field in dataclasses.fields(values)}
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}
    return dataclasses.replace(values, **given)


def settings(args: argparse.Namespace, file: ResultFile) -> tuple[Request, Effort]:
    """A run's. The limits go into its file."""
    from photofinish.measure.heat import Effort

    if args.prune_method and args.prune is None:
        raise InputError("--prune-method needs the share of weights to take out: --prune 0.2")
    if args.weights and (args.random_weights or len(set(args.models)) > 1):
        raise InputError("--weights are for one model, and not for --random-weights; leave one out")
    if args.profile and args.profile.is_file():
        raise InputError(f"{args.profile} is a file; give --profile a folder")
    file.limits, effort = applied(file.limits, args), applied(Effort(), args)
    return applied(Request(models=(), generate=args.command == "generate"), args), effort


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
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    _run_options(command("run", "measure models on several backends and batch sizes"))
    _run_options(command("generate", "measure language models' prefill and decode"))
    _report_options(command("report", "turn result files into markdown, HTML or CSV"))
    _pick_options(command("pick", "choose the best row within limits, and export it"))
    _compare_options(command("compare", "flag what got worse between two result files"))
    command("list", "show the models and variants")
    command("doctor", "show what can run on this machine, and why the rest cannot")
    return top


def _run_options(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("models", nargs="+", metavar="MODEL", help="see `photofinish list`")
    add("--backends", type=_words, metavar="A,B", help="variants, wildcards or `all`")
    add("--batch-sizes", type=_sizes, metavar="N,N|auto", help="default: 1,16,32,64")
    add(
        "--device",
        dest="devices",
        type=_devices,
        metavar="DEVICE",
        help="auto, cpu, cuda[:N] or cuda,cpu",
    )
    add("--data", metavar="PATH|NAME", help="a folder, table, .npz or text; imagenette or imdb")
    add("--calibration-data", metavar="PATH", help="examples for INT8 calibration")
    add(
        "--calibration-method",
        dest="calibration_methods",
        type=_methods,
        metavar="A,B",
        help=f"default: the best of {', '.join(CALIBRATION_METHODS)}",
    )
    add("--examples", type=_examples, metavar="N|all", help="default: 512, or 8 windows of text")
    add("--text-column", "--image-column", metavar="NAME", help="a table's texts or images")
    add("--label-column", metavar="NAME", help="a table's column of labels")
    add("--label-map", type=_label_map, metavar="A=0,B=1|FILE", help="from labels to classes")
    add("--input-shape", type=_counts, metavar="C,H,W", help="one input's shape, or its tokens")
    add(
        "--input",
        dest="inputs",
        action="append",
        metavar="NAME=SHAPE[:TYPE[:BOUND]]",
        help="once for each of several inputs, as in ids=128:int64:30000",
    )
    add("--outputs", choices=["classes", "values"], help="judge by predictions or by cosine")
    add("--scores-output", type=_count(0, 999), metavar="N", help="which output, counted from 0")
    add("--tokenizer", metavar="ID|FOLDER", help="for a model that brings none")
    add("--mean", type=_numbers(-1e6), metavar="R,G,B", help="of pixels from 0 to 1")
    add("--std", type=_numbers(1e-6), metavar="R,G,B", help="of pixels from 0 to 1")
    add("--crop-share", type=_number(0.1, 1), metavar="X", help="of a resized image's side")
    add("--weights", metavar="FILE", help="safetensors or a state dict")
    _trust_options(run)
    add("--random-weights", action="store_true", help="download nothing; F1 is not measured")
    add("--prune", type=_number(0.001, 0.99), metavar="SHARE", help="add pruned rows; e.g. 0.2")
    add("--prune-method", type=str.lower, choices=["unstructured", "structured"])
    add("--prompt-tokens", type=_tokens, metavar="N,N", help="for generation; default: 128")
    add("--new-tokens", type=_tokens, metavar="N,N", help="for generation; default: 128")
    add("--beams", type=_count(1, 64), metavar="N", help="for generation; default: 1, greedy")
    add("--phase", type=str.lower, choices=["both", "prefill", "decode"], help="or one alone")
    add("--baseline", type=str.lower, choices=BASELINES, help="for generation; FP32 if it fits")
    add("--include-transfers", action="store_true", help="also time copies to and from the GPU")
    add("--threads", type=_count(1, 4096), metavar="N", help="default: the usable physical cores")
    add(
        "--rounds",
        dest="least_rounds",
        type=_count(1, 10_000),
        metavar="N",
        help="at least; default: 5",
    )
    add("--warmup", type=_count(0, 10**6), metavar="N", help="calls; default: until times settle")
    add("--iterations", type=_count(1, 10**6), metavar="N", help="timed calls for each row")
    add("--profile", type=Path, metavar="DIR", help="write each row's trace and top operators")
    add("--final-pairs", type=_pairs, metavar="N", help="per final, or 0 for none; default: 5")
    add(
        "--timeout",
        dest="timeout_s",
        type=_number(0.001, 1e6),
        metavar="SECONDS",
        help="for each step of a row; default: 600",
    )
    _limit_options(run)
    add("--out", type=Path, metavar="FILE", help="default: a new file under results/")
    existing = run.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="finish --out or the newest run")
    existing.add_argument("--overwrite", action="store_true", help="replace --out")
    add("--verbose", action="store_true", help="show the workers' output and tracebacks")


def _report_options(report: argparse.ArgumentParser) -> None:
    add = report.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="default: the newest run")
    add("--format", type=str.lower, choices=["markdown", "html", "csv"], help="default: by --out")
    add("--price-per-hour", type=_prices, metavar="X|NAME=X,...", help="adds the cost of a million")
    _limit_options(report)
    where = report.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    where.add_argument("--update", type=Path, metavar="README", help="rewrite its results")


def _pick_options(pick: argparse.ArgumentParser) -> None:
    add = pick.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="default: the newest run")
    add("--objective", type=str.lower, choices=["latency", "throughput"], help="default: latency")
    add("--model", metavar="NAME", help="where the file has several")
    add("--batch-size", type=_count(1, MOST_BATCH_SIZE), metavar="N", help="default: any")
    add("--device", type=str.lower, metavar="DEVICE", help="default: any")
    for flag in ("--prompt-tokens", "--new-tokens", "--beams"):
        add(flag, type=_count(1, MOST_TOKENS), metavar="N", help="where the file has several")
    add("--phase", type=str.lower, choices=["both", "prefill", "decode"], help="likewise")
    add("--backends", type=_words, metavar="A,B", help="variants or wildcards that may win")
    add("--max-latency-ms", type=_number(0, 1e9), metavar="X", help="the median, per batch")
    add("--max-p99-ms", type=_number(0, 1e9), metavar="X", help="the 99th percentile, per batch")
    add("--max-ttft-ms", type=_number(0, 1e9), metavar="X", help="the time to the first token")
    add("--max-token-ms", type=_number(0, 1e9), metavar="X", help="the median for a further one")
    add(
        "--max-memory-mb", type=_number(0, 1e9), metavar="X", help="the peak above the idle process"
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
    add("--fail-above", type=_percent, default=5.0, metavar="PERCENT", help="default: 5")
    add(
        "--max-f1-drop",
        dest="f1_drop",
        type=_number(0, 1),
        default=0.01,
        metavar="X",
        help="default: 0.01",
    )
    add(
        "--rematch",
        type=_count(2, 1000),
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
    add("--max-f1-drop", type=_number(0, 1), metavar="X", help="of a sound row; default: 0.01")
    add("--min-agreement", type=_number(0, 1), metavar="X", help="without labels; default: 0.99")
    add("--min-cosine", type=_number(-1, 1), metavar="X", help="without classes; default: 0.99")
    add("--max-output-error", type=_number(0, 1e3), metavar="X", help="likewise; default: 0.1")
    add("--max-perplexity-rise", type=_number(0, 1e3), metavar="SHARE", help="default: 0.02")


def _words(text: str) -> tuple[str, ...]:
    if not (words := tuple(text.replace(",", " ").split())):
        raise argparse.ArgumentTypeError("give at least one value")
    return words


def _count(least: int, most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not re.fullmatch("[0-9]{1,12}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} to {most}")
        return int(text)

    return count


def _number(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := float(text)) and least <= value <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least:g} to {most:g}")
        return value

    return number


def _counts(text: str) -> tuple[int, ...]:
    return tuple(map(_count(1, MOST_BATCH_SIZE), _words(text)))


def _tokens(text: str) -> tuple[int, ...]:
    return tuple(map(_count(1, MOST_TOKENS), _words(text)))


def _sizes(text: str) -> tuple[int, ...] | str:
    return "auto" if text.strip().lower() == "auto" else _counts(text)


def _numbers(least: float) -> Callable[[str], tuple[float, ...]]:
    def numbers(text: str) -> tuple[float, ...]:
        return tuple(map(_number(least, 1e6), _words(text)))

    return numbers


def _percent(text: str) -> float:
    return _number(0, 1e6)(text.removesuffix("%"))


def _assignments(text: str) -> dict[str, str]:
    """`A=1,B=2`, or a JSON object. A JSON list gives each name its position."""
    if not text.lstrip().startswith(("{", "[")):
        pairs = [each.rpartition("=") for each in text.split(",") if each.strip()]
        return {name.strip(): value.strip() for name, _, value in pairs}
    found = json.loads(text)
    entries = found.items() if isinstance(found, dict) else ((v, k) for k, v in enumerate(found))
    return {str(name): "" if value is None else str(value) for name, value in entries}


def _label_map(text: str) -> dict[str, str]:
    try:
        in_file = "=" not in text and not text.startswith(("{", "["))
        found = _assignments(Path(text).expanduser().read_text("utf-8-sig") if in_file else text)
        if not found or "" in found:
            raise ValueError("an entry has no label")
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f'{error}; give cat=0,dog=1 or a JSON file such as {{"cat": 0, "dog": 1}}'
        ) from error
    return found


def _prices(text: str) -> dict[str, float]:
    if "=" not in text and "," in text and "{" not in text:
        raise argparse.ArgumentTypeError(
            "give one price, such as 2.5, or some as in cpu=0.1,H100=4"
        )
    return {name.casefold(): _number(0, 1e9)(price) for name, price in _assignments(text).items()}


def _examples(text: str) -> int | str:
    return "all" if text.lower() == "all" else _count(1, 10**9)(text)


def _methods(text: str) -> tuple[str, ...]:
    asked = set(_words(text.lower().replace("minmax", "min-max")))
    if unknown := asked - set(CALIBRATION_METHODS):
        known = ", ".join(CALIBRATION_METHODS)
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {known}")
    return tuple(method for method in CALIBRATION_METHODS if method in asked)


def _pairs(text: str) -> int:
    if (pairs := _count(0, 1000)(text)) == 1:
        raise argparse.ArgumentTypeError("one pair gives no interval; give 2 or more, or 0")
    return pairs


def _devices(text: str) -> tuple[str, ...]:
    devices = _words(text.lower())
    known = all(re.fullmatch("auto|cpu|cuda(:(0|[1-9][0-9]?))?", device) for device in devices)
    if not known or len(set(devices) - {"cpu"}) > 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not auto, cpu, cuda or cuda:N, or one of these and cpu, as in cuda,cpu"
        )
    return devices
