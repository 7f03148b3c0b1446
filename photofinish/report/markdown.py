"""Renders markdown reports, on their own or between two markers in a README."""

import html
import re
from collections.abc import Sequence
from pathlib import Path

from photofinish.errors import InputError
from photofinish.report import estimates, setting, steps, tables
from photofinish.report.conclusions import conclusions, reasons, row_warnings, unchecked
from photofinish.report.disturbances import warnings
from photofinish.report.sections import Section
from photofinish.report.text import escape
from photofinish.report.views import ranked_view, table_view
from photofinish.storage.paths import write_whole

START, END = "<!-- results:start -->", "<!-- results:end -->"
LEGEND = (
    "Bold marks the best cell for a device and batch size, and any too close to call. "
    "Times are ranked by their paired speed-up and the final, which drift does not touch."
)
GRAPHS = " Among themselves, CUDA graphs go by their own times."


def report(sections: Sequence[Section]) -> str:
    parts = [f"## {escape(setting.title(each))}\n\n{_body(each)}\n" for each in sections]
    parts += [f"## Estimates against measurements\n\n{t}\n" for t in estimates.across(sections)]
    return "\n".join(parts)


def update_between_markers(path: Path, sections: Sequence[Section]) -> None:
    old = path.read_bytes()
    region = re.search(f"(?s){START}(.*?){END}".encode(), old)
    if region is None:
        raise InputError(f"{path} has no place for results; add the lines {START} and {END}")
    blocks = "\n\n".join(
        f"<details>\n<summary>{html.escape(' '.join(setting.title(each).split()))}</summary>\n\n"
        f"{_body(each)}\n\n</details>"
        for each in sections
    )
    new = f"\n\n{blocks}\n\n".replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()
    write_whole(path, old[: region.start(1)] + new + old[region.end(1) :])


def _body(section: Section) -> str:
    facts = " ".join(f"{name}: {escape(value)}." for name, value in setting.facts(section).items())
    environment = f"**Environment.** {escape(setting.environment(section.machine))}"
    warned = [f"**Warning.** {escape(text)}" for text in row_warnings(section)]
    warned += map(escape, warnings(section.groups))
    if unranked := table_view(section):
        remarks = "\n".join(f"- {escape(text)}" for text in unranked.remarks(section))
        parts = [facts, *map(str, unranked.tables(section)), remarks, *warned]
        if not section.rows[0].is_estimate:
            parts.append(environment)
        return "\n\n".join(filter(None, parts))
    view = ranked_view(section)
    parts = [
        facts,
        tables.summary(section, view),
        *view.timings(section),
        "\n".join(f"- {escape(text)}" for text in reasons(section) + unchecked(section)),
        *warned,
        tables.memory(section),
        view.quality(section),
        *tables.further_metrics(section),
        *map(str, steps.tables(section)),
        *tables.running_costs(section, view),
        LEGEND + GRAPHS if any(row.replays_graph for row in section.rows) else LEGEND,
        f"**Conclusions**\n\n{conclusions(section)}",
        environment,
    ]
    return "\n\n".join(filter(None, parts))
