"""Shows how far each 8-bit variant could go within the limits, and which layers it left out."""

import contextlib
from dataclasses import dataclass

import msgspec

from photofinish.report.sections import Section
from photofinish.report.text import Table, figure, filled, listed
from photofinish.results.schema import Amount


@dataclass(frozen=True)
class Step:
    change: str
    work_share: Amount
    error: Amount
    speed: Amount | None
    chosen: bool


@dataclass(frozen=True)
class Search:
    """The keys of `ran` that describe a search for the layers to keep in floating point."""

    max_calibration_error: Amount
    float_layers: list[str]
    quantization_steps: list[Step]


def tables(section: Section) -> list[Table]:
    """Returns a table for each variant that had to try more than quantizing every layer."""
    searches: dict[str, Search] = {}
    for row in section.rows:
        with contextlib.suppress(msgspec.ValidationError):
            searches.setdefault(section.label(row), msgspec.convert(row.ran, Search))
    return [
        table
        for name, search in searches.items()
        if len(search.quantization_steps) > 1
        for table in filled(_title(name, search), list(map(_line, search.quantization_steps)))
    ]


def _title(name: str, search: Search) -> str:
    kept = listed(search.float_layers) if search.float_layers else "no layer"
    return (
        f"Quantizing {name} up to an output error of {search.max_calibration_error:g} on the "
        f"calibration examples keeps {kept} in floating point"
    )


def _line(step: Step) -> dict[str, str]:
    return {
        "step": step.change + (" (chosen)" if step.chosen else ""),
        "work in 8 bits": f"{step.work_share:.0%}",
        "output error": figure(step.error),
        "rough speed": f"{step.speed:.2f}×" if step.speed else "",
    }
