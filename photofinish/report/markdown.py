"""Whole reports: on their own, or between two markers in a README."""

import html
import re
from collections.abc import Sequence
from pathlib import Path

from photofinish.errors import InputError
from photofinish.report import tables
from photofinish.report.conclusions import conclusions
from photofinish.report.sections import Section
from photofinish.report.text import escape
from photofinish.results import Machine

START, END = "<!-- results:start -->", "<!-- results:end -->"
LEGEND = (
    "Bold marks the best cell for a device and batch size, and any too close to call. "
    "Times are ranked by their paired speed-up and the final, which drift does not touch."
)


def report(sections: Sequence[Section]) -> str:
    return "\n".join(f"## {escape(_title(each))}\n\n{_body(each)}\n" for each in sections)


def update_between_markers(path: Path, sections: Sequence[Section]) -> None:
    old = path.read_bytes()
    region = re.search(f"(?s){START}(.*?){END}".encode(), old)
    if region is None:
        raise InputError(f"{path} has no place for results; add the lines {START} and {END}")
    blocks = "\n\n".join(
        f"<details>\n<summary>{html.escape(' '.join(_title(each).split()))}</summary>\n\n"
        f"{_body(each)}\n\n</details>"
        for each in sections
    )
    new = f"\n\n{blocks}\n\n".replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()
    draft = path.resolve().with_name(f".{path.name}.tmp")
    draft.write_bytes(old[: region.start(1)] + new + old[region.end(1) :])
    draft.chmod(path.stat().st_mode)
    draft.replace(path.resolve())


def _title(section: Section) -> str:
    machine = section.machine
    hardware = [machine.cpu if each == "cpu" else machine.gpu or each for each in section.devices]
    flag = ", random weights" if section.random_weights else ""
    return f"{section.model} on {' and '.join(hardware)}{flag}"


def _body(section: Section) -> str:
    parts = [
        _setting(section),
        tables.summary(section),
        tables.latency(section),
        tables.memory(section),
        tables.quality(section),
        LEGEND,
        f"**Conclusions**\n\n{conclusions(section)}",
        f"**Environment.** {escape(_environment(section.machine))}",
    ]
    return "\n\n".join(parts)


def _setting(section: Section) -> str:
    params = section.rows[0].params
    examples = next((row.quality.examples for row in section.rows if row.quality), None)
    shapes = params.get("input_shapes")
    facts = {
        "Weights": "random" if section.random_weights else params.get("checkpoint"),
        "Scored on": examples and f"{params.get('dataset', 'unnamed data')}, {examples} examples",
        "Calibration": params.get("calibration"),
        "Inputs": isinstance(shapes, dict)
        and ", ".join(f"{k} {_shape(v)}" for k, v in shapes.items()),
        "Threads": params.get("threads"),
        "Copies to and from the GPU": params.get("include_transfers") and "timed",
    }
    return " ".join(f"{name}: {escape(value)}." for name, value in facts.items() if value)


def _shape(shape: object) -> str:
    return str(shape).strip("[]").replace(", ", "×")


def _environment(machine: Machine) -> str:
    cpu = f"{machine.cpu}, {machine.cores} usable cores" if machine.cores else machine.cpu
    cpu += f" ({', '.join(machine.cpu_features)})" if machine.cpu_features else ""
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    return "; ".join(filter(None, [machine.gpu, cpu, machine.system, versions])) + "."
