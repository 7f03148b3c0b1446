"""Finds the faster rows that stand-in data cannot judge, and the command that would judge them."""

import re
from typing import Any

from photofinish.report.sections import RowGroup, Section
from photofinish.request import BATCH_SIZES, FLAGS
from photofinish.results import ranking
from photofinish.results.schema import Row

PLACEHOLDER = "YOUR_DATA"
# Each built-in data set suits the checkpoints of one task whose names match a pattern.
KNOWN_DATA = {
    "image": ("imagenette", r"in1k|imagenet|^google/vit-\w+-patch\d+-\d+$"),
    "text": ("imdb", r"imdb|sst-?2"),
}
# These options of a request decide which model is built, and how it is timed and judged.
KEPT_OPTIONS = (
    *("weights", "tokenizer", "input_shape", "inputs", "outputs", "scores_output", "mean", "std"),
    *("crop_share", "allow_pickle", "trust_remote_code", "prune", "prune_method", "devices"),
    *("batch_sizes", "calibration_data", "calibration_methods", "include_transfers", "threads"),
    *("image_size", "sort_by_length", "candidates"),
)


def contenders(section: Section, group: RowGroup) -> list[Row]:
    """Returns the group's rows that would win if real data confirmed them, the fastest first."""
    winner = group.leaders[0] if group.leaders else None
    found = (row for row in group.rows if ranking.needs_real_data(row, section.limits))
    faster = (row for row in found if _speed(row) > (_speed(winner) if winner else 0))
    return sorted(faster, key=_speed, reverse=True)


def command(section: Section) -> list[str]:
    """Returns the arguments that measure the contenders and the winners again, on real data.

    A module that a Python caller passed has no name on the command line, and so gets none.
    """
    first = section.rows[0]
    request = section.requests.get(first.request or "", {})
    if request.get("live"):
        return []
    rows = [row for group in section.groups for row in contenders(section, group)]
    rows += [row for group in section.groups for row in group.leaders[:1] if not row.is_baseline]
    data, model = _known_data(first) or PLACEHOLDER, section.model
    if data == "imdb" and not request.get("weights"):
        # The environment may have chosen the checkpoint of a built-in name.
        model = str(first.params["checkpoint"])
    # A candidate's row comes with its own option.
    backends = [row.backend for row in rows if not row.backend.startswith("candidate:")]
    options = ["--data", data, "--backends", ",".join(dict.fromkeys(backends or [first.backend]))]
    for name in KEPT_OPTIONS:
        options += _option(name, request.get(name))
    for name in ranking.FIGURE_NAMES:
        if name in section.limits.typed:
            options += _option(name, getattr(section.limits, name))
    return ["run", *options, "--", model] if model.startswith("-") else ["run", model, *options]


def _speed(row: Row) -> float:
    if row.speedup:
        return row.speedup.value
    return 1 / row.latency_ms.median if row.latency_ms else 0


def _known_data(row: Row) -> str | None:
    name, pattern = KNOWN_DATA.get(str(row.params.get("task")), (None, ""))
    return name if re.search(pattern, str(row.params.get("checkpoint")), re.IGNORECASE) else None


def _option(name: str, value: Any) -> list[str]:
    flag = "--device" if name == "devices" else ranking.flag_of(FLAGS.get(name, name))
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    values = list(value) if isinstance(value, list | tuple) else [value]
    if name == "batch_sizes" and tuple(values) == BATCH_SIZES:
        return []
    texts = list(map(str, values))
    return [
        f"{flag}={text}"
        for text in (texts if name in ("inputs", "candidates") else [",".join(texts)])
    ]
