"""Renders markdown reports, on their own or between two markers in a README."""

import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from photofinish.errors import InputError
from photofinish.report import estimates, quantization, samples, setting, steps, tables
from photofinish.report.conclusions import conclusions, reasons, row_warnings, unchecked
from photofinish.report.disturbances import warnings
from photofinish.report.sections import Section
from photofinish.report.text import escape, shell_line
from photofinish.report.verdict import PROGRAM, verdict_of
from photofinish.report.views import answer_of, ranked_view, table_view
from photofinish.storage.paths import write_whole

START, END = "<!-- results:start -->", "<!-- results:end -->"
BOLD = "Bold marks the best cell for a device and batch size, and any too close to call."
RANKING = (
    "Rows are ranked by their speed-up, and close ones by a final, which is a tie-break in fresh "
    "processes."
)
SHARED_ROUNDS = "The rows took turns in the same rounds, so a speed-up is the ratio of two times."
OWN_ROUNDS = (
    "Each row took turns with the baseline in rounds of its own, so a speed-up allows for the "
    "machine's drift, and can differ from the ratio of two times."
)
GRAPHS = "Among themselves, CUDA graphs go by their own times."
ESTIMATED_LOSS = (
    '"Est. loss" is the F1 that a row loses if the baseline\'s probabilities are right. '
    "It decides nothing."
)


def report(sections: Sequence[Section], program: Sequence[str] = PROGRAM) -> str:
    """Renders the whole report. `program` starts any command that a verdict suggests."""
    ordered = sorted(sections, key=lambda each: not answer_of(each))
    parts = [f"## {escape(setting.title(each))}\n\n{_body(each, program)}\n" for each in ordered]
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


def _body(section: Section, program: Sequence[str] = PROGRAM) -> str:
    facts = " ".join(f"{name}: {escape(value)}." for name, value in setting.facts(section).items())
    environment = f"**Environment.** {escape(setting.environment(section.machine))}"
    warned = [f"**Warning.** {escape(text)}" for text in row_warnings(section)]
    warned += map(escape, warnings(section.groups))
    if unranked := table_view(section):
        remarks = "\n".join(f"- {escape(text)}" for text in unranked.remarks(section))
        said = "\n\n".join(map(escape, unranked.answer.verdict(section) if unranked.answer else ()))
        parts = [said and f"**Verdict.** {said}"]
        parts += [facts, *map(str, unranked.tables(section)), remarks, *warned]
        if not section.rows[0].is_estimate:
            parts.append(environment)
        return "\n\n".join(filter(None, parts))
    view = ranked_view(section)
    states = reasons(section) + unchecked(section, beyond_verdict=True)
    parts = [
        _verdict(section, program),
        facts,
        tables.summary(section, view),
        *view.timings(section),
        "\n".join(f"- {escape(text)}" for text in states),
        *warned,
        tables.memory(section),
        tables.artifact_sizes(section),
        view.quality(section),
        view.quality_note(section) or "",
        *tables.further_metrics(section),
        samples.in_markdown(section),
        *map(str, [*quantization.tables(section), *steps.tables(section)]),
        *tables.running_costs(section, view),
        " ".join(_legend(section)),
        (found := conclusions(section)) and f"**Conclusions**\n\n{found}",
        environment,
    ]
    return "\n\n".join(filter(None, parts))


def _verdict(section: Section, program: Sequence[str]) -> str:
    found = verdict_of(section)
    parts = [
        f"**Verdict.** {escape(found.lead)}",
        "\n".join(f"- {escape(choice)}" for choice in found.choices),
        *map(escape, found.remarks),
    ]
    if found.command:
        parts.append(f"    {shell_line([*program, *found.command])}")
    return "\n\n".join(parts)


def _legend(section: Section) -> Iterator[str]:
    yield BOLD
    if section.from_older_log:
        yield "Rows are ranked by their logged times."
        return
    yield RANKING
    if any(group.has_speedups for group in section.groups):
        yield SHARED_ROUNDS if all(g.shares_rounds for g in section.groups) else OWN_ROUNDS
    if any(r.replays_graph for g in section.groups if not g.shares_rounds for r in g.rows):
        yield GRAPHS
    if any(row.quality and row.quality.estimated_loss for row in section.rows):
        yield ESTIMATED_LOSS
