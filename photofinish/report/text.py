"""Figures and users' words as markdown text."""

import math
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from photofinish.results import Interval

MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def one_line(text: object) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())


def escape(text: object) -> str:
    return MARKUP.sub(r"\\\g<0>", one_line(text)).translate(ENTITIES)


def figure(value: float) -> str:
    """Three significant digits, which is all that a timing can carry, but whole numbers in full."""
    if value <= 0:
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(float(f'{value:.3g}'))))}f}"


def ratio(interval: Interval) -> str:
    bounds = f" ({figure(interval.low)}–{figure(interval.high)})"
    return f"{figure(interval.value)}×" + (bounds if interval.low != interval.high else "")


def listed(words: Iterable[object]) -> str:
    *first, last = map(str, words)
    return f"{', '.join(first)} and {last}" if first else last


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], align: Sequence[str]) -> str:
    return tabulate(rows, headers, "pipe", disable_numparse=True, colalign=align)
