"""Formats figures, intervals and users' words as markdown text."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from photofinish.results.intervals import has_width
from photofinish.results.schema import Interval

MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
MAX_DECIMALS = 12
UNITS = (("h", 3600), ("min", 60), ("s", 1))
ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


@dataclass(frozen=True)
class Table:
    """A table of plain text for any report. The first column holds words, and the rest figures."""

    title: str
    headers: Sequence[str]
    lines: Sequence[Sequence[str]]

    def __str__(self) -> str:
        """Renders the table as markdown."""
        align = ["left"] + ["right"] * (len(self.headers) - 1)
        lines = [[escape(cell) for cell in line] for line in self.lines]
        return f"**{escape(self.title)}**\n\n{table(self.headers, lines, align)}"


def filled(title: str, lines: Sequence[Mapping[str, str]]) -> list[Table]:
    """Returns a table without its empty columns, or no table if there are no lines."""
    headers = [key for key in (lines[0] if lines else ()) if any(line[key] for line in lines)]
    cells = [[line[key] for key in headers] for line in lines]
    return [Table(title, headers, cells)] if lines else []


def one_line(text: object) -> str:
    if not (text := str(text)).isprintable():
        text = "".join(each if each.isprintable() else " " for each in text)
    return " ".join(text.split())


def shell_line(words: Iterable[str]) -> str:
    """Quotes a command for the shell, on one line and with no character that a terminal obeys."""
    return "".join(each if each.isprintable() else " " for each in shlex.join(words))


def escape(text: object) -> str:
    return MARKUP.sub(r"\\\g<0>", one_line(text)).translate(ENTITIES)


def figure(value: float) -> str:
    """Rounds to three significant digits, all that a timing can carry, but keeps whole digits."""
    if value <= 0:
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(float(f'{value:.3g}'))))}f}"


def duration(seconds: float) -> str:
    unit, size = next(each for each in UNITS if seconds >= 2 * each[1] or each[1] == 1)
    return f"{figure(seconds / size)} {unit}"


def ratio(interval: Interval, mark: str = "") -> str:
    text = f"{figure(interval.value)}×{mark}"
    if not has_width(interval):
        return text
    low, high = figure(interval.low), figure(interval.high)
    if low == high:
        low, high = bounds(interval.low, interval.high, 2)
    return f"{text} ({low}–{high})"


def percent(share: Interval, digits: int = 0) -> str:
    text = f"{share.value * 100:.{digits}f}%"
    if not has_width(share):
        return text
    low, high = bounds(share.low * 100, share.high * 100, digits)
    return f"{text} ({low}–{high})"


def rise_interval(rise: Interval) -> str:
    """Formats the interval of a ratio as changes in percent."""
    low, high = bounds((rise.low - 1) * 100, (rise.high - 1) * 100, 1, "+")
    return f"{low}% to {high}%"


def bounds(low: float, high: float, decimals: int, sign: str = "") -> tuple[str, str]:
    """Formats an interval's ends, with more decimals where rounding would make them equal."""
    while decimals < MAX_DECIMALS and round(low, decimals) == round(high, decimals):
        decimals += 1
    return f"{low:{sign}.{decimals}f}", f"{high:{sign}.{decimals}f}"


def span(values: Sequence[float], show: Callable[[float], str] = figure) -> str:
    return " to ".join(dict.fromkeys([show(min(values)), show(max(values))]))


def listed(words: Iterable[object]) -> str:
    *first, last = map(str, words)
    return f"{', '.join(first)} and {last}" if first else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], align: Sequence[str]) -> str:
    return tabulate(rows, headers, "pipe", disable_numparse=True, colalign=align)
