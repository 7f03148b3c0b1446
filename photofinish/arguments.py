"""The command line's grammar. `docs/cli.md` describes it."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

from photofinish import __version__
from photofinish.interfaces import CALIBRATION_METHODS

MOST_BATCH_SIZE = 65536


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="photofinish",
        description="Find the fastest way to run a model that still gives the right answers.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"photofinish {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    _run_options(command("run", "measure models on several backends and batch sizes"))
    _report_options(command("report", "turn result files into markdown tables"))
    command("list", "show the models and variants")
    command("doctor", "show what can run on this machine, and why the rest cannot")
    return top


def _run_options(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("models", nargs="+", metavar="MODEL", help="see `photofinish list`")
    add("--backends", type=_words, metavar="A,B", help="variants, wildcards or `all`")
    add("--batch-sizes", type=_counts, metavar="N,N", help="default: 1,16,32,64")
    add(
        "--device",
        dest="devices",
        type=_devices,
        metavar="DEVICE",
        help="auto, cpu, cuda[:N] or cuda,cpu",
    )
    add("--data", metavar="PATH|NAME", help="an image folder, a text table, imagenette or imdb")
    add("--calibration-data", metavar="PATH", help="examples for INT8 calibration")
    add(
        "--calibration-method",
        dest="calibration_methods",
        type=_methods,
        metavar="A,B",
        help=f"default: the best of {', '.join(CALIBRATION_METHODS)}",
    )
    add("--examples", type=_examples, default=512, metavar="N|all", help="to score; default: 512")
    add("--text-column", metavar="NAME", help="a table's column of texts")
    add("--label-column", metavar="NAME", help="a table's column of labels")
    add("--input-shape", type=_counts, metavar="C,H,W", help="one input's shape, or its tokens")
    add("--random-weights", action="store_true", help="download nothing; F1 is not measured")
    add("--prune", type=_number(0.001, 0.99), metavar="SHARE", help="add pruned rows; e.g. 0.2")
    add("--prune-method", type=str.lower, choices=["unstructured", "structured"])
    add("--include-transfers", action="store_true", help="also time copies to and from the GPU")
    add("--threads", type=_count(1, 4096), metavar="N", help="default: the usable physical cores")
    add(
        "--rounds",
        dest="least_rounds",
        type=_count(1, 10_000),
        metavar="N",
        help="at least; default: 5",
    )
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
    add("--format", choices=["markdown"], default="markdown")
    _limit_options(report)
    where = report.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    where.add_argument("--update", type=Path, metavar="README", help="rewrite its results")


def _limit_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--max-f1-drop", type=_number(0, 1), metavar="X", help="of a sound row; default: 0.01")
    add("--min-agreement", type=_number(0, 1), metavar="X", help="without labels; default: 0.99")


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


def _examples(text: str) -> int | None:
    return None if text.lower() == "all" else _count(1, 10**9)(text)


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
