"""Functions that turn the text of an option into its value."""

import argparse
import codecs
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from photofinish.interfaces import CALIBRATION_METHODS
from photofinish.request import MAX_BATCH_SIZE

MAX_TOKENS = 2**20
POSITIONS = {"off": False, "false": False, "on": True, "true": True}
# A class may be called `[UNK]`, which starts no JSON list.
JSON_START = re.compile(r"\s*(\{|\[(?![A-Za-z]))")
NUMBERED_CLASSES = (
    re.compile(r"(?P<index>[0-9]{1,9})[\s,;:]+(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*?\S)\s*[\t,;:]\s*(?P<index>[0-9]{1,9})"),
)


def words(text: str) -> tuple[str, ...]:
    if not (found := tuple(text.replace(",", " ").split())):
        raise argparse.ArgumentTypeError("give at least one value")
    return found


def whole(least: int, most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not re.fullmatch("[0-9]{1,12}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} to {most}")
        return int(text)

    return count


def real(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := float(text)) and least <= value <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least:g} to {most:g}")
        return value

    return number


def sizes(text: str) -> tuple[int, ...] | str:
    return "auto" if text.strip().lower() == "auto" else wholes(1, MAX_BATCH_SIZE)(text)


def reals(least: float, most: float = 1e6) -> Callable[[str], tuple[float, ...]]:
    def numbers(text: str) -> tuple[float, ...]:
        return tuple(map(real(least, most), words(text)))

    return numbers


def percent(text: str) -> float:
    return real(0, 1e6)(text.removesuffix("%"))


def encoding(text: str) -> str:
    try:
        name = codecs.lookup(text.strip()).name
        "".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a text encoding; give one such as utf-8, cp1252 or utf-16"
        ) from None
    # This codec reads UTF-8 both with and without a byte-order mark.
    return "utf-8-sig" if name == "utf-8" else name


def _assignments(text: str) -> dict[str, str]:
    """Reads `A=1,B=2`, or a JSON object. A JSON list gives each name its position."""
    if not text.lstrip().startswith(("{", "[")):
        parts = [each.rpartition("=") for each in re.split("[,\n]", text) if each.strip()]
        return {name.strip(): value.strip() for name, _, value in parts}
    found = json.loads(text)
    if isinstance(found, list):
        return _positions(found)
    return {str(name): "" if value is None else str(value) for name, value in found.items()}


def _positions(names: Sequence[Any]) -> dict[str, str]:
    """A name that is listed twice maps to no class, so that only examples with it are refused."""
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[str(name)].append(str(place))
    return {name: " or ".join(each) for name, each in places.items()}


def _label_file(path: Path) -> dict[str, str]:
    """Reads what `_assignments` does, or a class on each line, with or without its index."""
    if "\0" in (text := path.read_text("utf-8-sig")):
        raise UnicodeError
    lines = [line.strip() for line in text.split("\n") if not line.startswith("# ")]
    lines = "\n".join(lines).strip().split("\n")
    filled = [line for line in lines if line]
    is_json = path.suffix.lower() == ".json" or JSON_START.match(text)
    if is_json or all("=" in line for line in filled):
        return _assignments("\n".join(lines))
    for pattern in NUMBERED_CLASSES:
        found = [match for line in filled if (match := pattern.fullmatch(line))]
        indices = sorted(int(match["index"]) for match in found)
        if indices == list(range(len(filled))):
            return _positions([m["name"] for m in sorted(found, key=lambda m: int(m["index"]))])
    if len(filled) < len(lines):
        raise ValueError(
            f"an empty line follows {lines[lines.index('') - 1]!r}, and may be a class"
        )
    return _positions(lines)


def label_map(text: str) -> dict[str, str]:
    try:
        if "=" in text or text.startswith(("{", "[")):
            found = _assignments(text)
        else:
            found = _label_file(Path(text).expanduser())
        if not found or "" in found:
            raise ValueError("an entry has no label")
    except UnicodeError as error:
        raise argparse.ArgumentTypeError(
            f"{text} is not UTF-8 text; save it as UTF-8, since --encoding is for the data alone"
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(
            f"{error}; give cat=0,dog=1, a file with a class on each line, "
            'or a JSON file such as {"cat": 0, "dog": 1}'
        ) from error
    return found


def prices(text: str) -> dict[str, float]:
    if "=" not in text and "," in text and "{" not in text:
        raise argparse.ArgumentTypeError(
            "give one price, such as 2.5, or some as in cpu=0.1,H100=4"
        )
    return {name.casefold(): real(0, 1e9)(price) for name, price in _assignments(text).items()}


def examples(text: str) -> int | str:
    return "all" if text.lower() == "all" else whole(1, 10**9)(text)


def methods(text: str) -> tuple[str, ...]:
    asked = among(CALIBRATION_METHODS)(text.lower().replace("minmax", "min-max"))
    return tuple(method for method in CALIBRATION_METHODS if method in asked)


def pairs(text: str) -> int:
    if (count := whole(0, 1000)(text)) == 1:
        raise argparse.ArgumentTypeError("one pair gives no interval; give 2 or more, or 0")
    return count


def devices(text: str) -> tuple[str, ...]:
    found = words(text.lower())
    known = all(re.fullmatch("auto|cpu|cuda(:(0|[1-9][0-9]?))?", device) for device in found)
    if not known or len(set(found) - {"cpu"}) > 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not auto, cpu, cuda or cuda:N, or one of these and cpu, as in cuda,cpu"
        )
    return found


def wholes(least: int, most: int) -> Callable[[str], tuple[int, ...]]:
    return lambda text: tuple(map(whole(least, most), words(text)))


def among(known: Collection[str]) -> Callable[[str], tuple[str, ...]]:
    def chosen(text: str) -> tuple[str, ...]:
        found = words(text.lower())
        if unknown := set(found) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return tuple(dict.fromkeys(found))

    return chosen


def positions(text: str) -> tuple[bool, ...]:
    return tuple(POSITIONS[each] for each in among(POSITIONS)(text))


def listed(text: str) -> tuple[str, ...]:
    """Splits the text at commas alone, since a path may hold a space."""
    return tuple(dict.fromkeys(each.strip() for each in text.split(",")))


def single(kind: Callable[[str], tuple[Any, ...]]) -> Callable[[str], tuple[Any, ...]]:
    def one(text: str) -> tuple[Any, ...]:
        if len(found := kind(text)) > 1:
            raise argparse.ArgumentTypeError("give one value for a run; `estimate` sweeps several")
        return found

    return one
