"""Writes the parts that every export has: a loader from a template, a README and its facts."""

import dataclasses
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from photofinish.report.text import escape, figure, one_line
from photofinish.results.schema import Machine, Row

EXPORT_FORMAT = 1
FACTS_FILE = "export.json"
IMPORT = re.compile(r"^(?:import|from) [\w.]+(?: import .*| as \w+)?\n", re.MULTILINE)


def write_loader(
    draft: Path, template: Path, parts: str, warnings: Sequence[str], fields: Mapping[str, str]
) -> None:
    """Fills in a template as `predict.py`. The imports of the pasted `parts` go to the top."""
    comments = (
        line for each in warnings for line in textwrap.wrap(one_line(f"Warning: {each}"), 98)
    )
    filled = {
        "IMPORTS": "".join(sorted(set(IMPORT.findall(parts)), key=lambda i: (i[0] == "f", i))),
        "PARTS": re.sub(r"\n{4,}", "\n\n\n", IMPORT.sub("", parts)).strip(),
        "WARNINGS": "".join(f"# {line}\n" for line in comments),
        **fields,
    }
    source = re.sub(r"@(\w+)@", lambda found: filled[found[1]], template.read_text("utf-8"))
    (draft / "predict.py").write_text(source, "utf-8")


def write_readme(
    draft: Path, row: Row, measured_on: Machine, checked: Mapping[str, Any], usage: str
) -> None:
    latency = f"{figure(row.latency_ms.median)} ms a batch" if row.latency_ms else "no time"
    hardware = measured_on.cpu if row.device == "cpu" else measured_on.gpu
    warnings = "".join(f"\n**Warning.** {escape(each)}\n" for each in checked["warnings"])
    if checked["not_checked"]:
        warnings += f"\n**Its quality was not checked:** {escape(checked['not_checked'])}.\n"
    (draft / "README.md").write_text(
        f"""# {escape(row.model)} as {escape(row.name)}

For {row.device} at batch {row.batch_size}, where photofinish measured {latency}
on {escape(hardware)}.
A new process gave its first answer after {figure(checked["first_answer_s"])} s.
{warnings}{usage}""",
        "utf-8",
    )


def write_facts(
    draft: Path,
    row: Row,
    measured_on: Machine,
    built_on: Machine,
    checked: Mapping[str, Any],
    libraries: Sequence[str],
) -> None:
    """Writes the facts, which list every other file. `libraries` are those beside the machine's."""
    facts = {
        "format": EXPORT_FORMAT,
        "files": sorted(str(each.relative_to(draft)) for each in draft.rglob("*")),
        "check": checked,
        "libraries": {name: version(name) for name in libraries},
        "built_on": dataclasses.asdict(built_on),
        "measured_on": dataclasses.asdict(measured_on),
        "row": dataclasses.asdict(row),
    }
    (draft / FACTS_FILE).write_text(json.dumps(facts) + "\n")
