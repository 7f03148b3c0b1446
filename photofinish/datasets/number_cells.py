"""Reads a table's cell as a number, in the spellings that spreadsheets write."""

import math
import re
from collections.abc import Iterable
from typing import Any

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "?"}
BOOLEANS = {"false": 0.0, "true": 1.0}
# A number in any spelling, including those with units, which `parse_number` refuses.
NUMBER_LIKE = re.compile(r"[-+\u2212($€£'\s]*[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[-%)$€£\s]*")
AMBIGUOUS = re.compile(r"[-+\u2212(]?[1-9]\d{0,2}[.,]\d{3}\)?")
FRACTION = re.compile(r"(?P<whole>.*)(?P<mark>[.,])\d+([eE][-+]?\d+)?\)?")
GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<separator>[.,'\u2019\s])\d{3}((?P=separator)\d{3})*(?!\d)"
)


def is_missing(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lower() in MISSING


def is_number(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.lower() in BOOLEANS or NUMBER_LIKE.fullmatch(cell))


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """Gives the mark that numbers such as 0,5 or 1,234.5 settle. 1,234 alone settles nothing."""
    numbers = (cell for cell in cells if is_number(cell) and not AMBIGUOUS.fullmatch(cell))
    fractions = filter(None, map(FRACTION.fullmatch, numbers))
    marks = {each["mark"] for each in fractions if each["mark"] not in each["whole"]}
    return marks.pop() if len(marks) == 1 else None


def parse_number(cell: Any, mark: str | None) -> float:
    """Gives NaN for a missing value. Without a decimal `mark`, a comma raises ValueError."""
    text = str(cell).lower()
    if text in MISSING or text in BOOLEANS:
        return BOOLEANS.get(text, math.nan)
    text = text.replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    grouped = GROUPED.match(text)
    if grouped and grouped["separator"] not in (mark or ".,"):
        text = grouped[0].replace(grouped["separator"], "") + text[grouped.end() :]
    # Swapping the two marks makes `float` refuse a stray point among decimal commas.
    return float(text.translate(str.maketrans(",.", ".,")) if mark == "," else text)
