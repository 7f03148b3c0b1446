"""Renders what a run prints for a model: the verdict, the main tables and the warnings.

The text is markdown that is wrapped for a terminal, and is meant to fit on one screen.
"""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from photofinish.report import (
    conclusions,
    disturbances,
    lengths,
    real_data,
    samples,
    setting,
    steps,
)
from photofinish.report.brief_tables import WIDTH, brief_tables, ran_variants
from photofinish.report.markdown import report
from photofinish.report.sections import Section
from photofinish.report.tables import UNSOUND, peak_mb
from photofinish.report.text import escape, listed, shell_line
from photofinish.report.verdict import FAULTS, verdict_of
from photofinish.report.views import ranked_view, table_view
from photofinish.results import ranking
from photofinish.results.schema import Row

INDENT = " " * 4
# A runtime's error can fill the screen, so it is cut to this length. `report` gives all of it.
MAX_REASON_LENGTH = 150


def brief(section: Section, program: Sequence[str], max_lines: int) -> str:
    """Renders a section in `max_lines` if it can. `program` is the command for photofinish."""
    if view := table_view(section):
        if not view.answer:
            return report([section]).rstrip("\n")
        said = [_wrapped(escape(text)) for text in view.answer.verdict(section)]
        remarks = [*map(escape, view.remarks(section)), *_warnings(section)]
        notes = "\n".join(map(_wrapped, remarks))
        above = [f"## Verdict for {escape(setting.title(section))}", *said]
        return "\n\n".join(filter(None, ["\n".join(above), str(view.tables(section)[0]), notes]))
    found = verdict_of(section)
    above = [f"## Verdict for {escape(setting.title(section))}", _wrapped(escape(found.lead))]
    above += [_wrapped(escape(choice), indent="  ") for choice in found.choices]
    above += [_wrapped(escape(remark)) for remark in found.remarks]
    if found.command:
        above.append(command_lines([[*program, *found.command]]))
    verdict = "\n".join(above)
    notes = "\n".join(map(_wrapped, _notes(section)))
    room = max_lines - len(f"{verdict}\n\n\n{notes}".splitlines())
    tables = brief_tables(section, room)
    texts = samples.briefly(section, room - len(tables.splitlines()) - 1)
    return "\n\n".join(filter(None, [verdict, tables, texts, notes]))


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent * 2,
        break_long_words=False,
        break_on_hyphens=False,
    )


def command_lines(commands: Sequence[Sequence[str]], comments: Sequence[str] = ()) -> str:
    """Indents commands, and continues long ones on further lines, so that they can be copied.

    Each command gets its comment, if there is room.
    """
    lines = []
    for number, (first, *others) in enumerate(commands):
        lines.append(INDENT + shell_line([first]))
        for word in (shell_line([each]) for each in others):
            if len(f"{lines[-1]} {word} \\") > WIDTH:
                lines[-1] += " \\"
                lines.append(f"{INDENT}  {word}")
            else:
                lines[-1] += f" {word}"
        if comments and len(commented := f"{lines[-1]}  # {comments[number]}") <= WIDTH:
            lines[-1] = commented
    # A blank line makes them a code block, in which markdown leaves a user's names alone.
    plain = all(escape(text) == text for text in map(shlex.join, commands))
    return "\n".join(lines if plain else ["", *lines])


def _notes(section: Section) -> Iterator[str]:
    """Yields the paragraphs below the tables, as markdown."""
    view = ranked_view(section)
    if ran_variants(section):
        yield " ".join(_legend(section))
    if view.names_bottleneck and (bottleneck := steps.bottleneck(section)):
        yield escape(bottleneck)
    # The verdict has already said why these have no score.
    explained = section.random_weights or section.rows[0].dataset in ranking.STAND_INS
    if not explained and (note := view.quality_note(section)):
        yield note
    yield from map(escape, _faults(section))
    yield from _warnings(section)


def _warnings(section: Section) -> Iterator[str]:
    for text in conclusions.row_warnings(section, briefly=True):
        yield f"Warning: {escape(text)}"
    for text in disturbances.warnings(section.groups, briefly=True):
        yield f"Warning: {escape(text)}"


def _legend(section: Section) -> Iterator[str]:
    marked = any(row.status == "ok" and section.why_unsound(row) for row in section.rows)
    yield f"Bold is best or nearly so{f'; {UNSOUND} cannot win' if marked else ''}."
    if any(map(peak_mb, section.rows)):
        yield "Peak memory is in MB, on top of Python and its libraries."
    if sizes := lengths.sentence(section.rows[0]):
        yield escape(sizes)
    if scored := setting.scored_elsewhere(section):
        yield f"Quality was scored at {scored}."


def _faults(section: Section) -> Iterator[str]:
    """Says why rows have no time or cannot win, with the first reason for each variant and state.

    The verdict accounts for the rows that were left out, and for those that need real data.
    """
    told = {row.id for row in section.rows if row.left_out}
    if any(real_data.contenders(section, group) for group in section.groups):
        told |= {row.id for row in section.rows if ranking.needs_real_data(row, section.limits)}
    by_variant: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in section.rows:
        if section.why_unsound(row) and row.id not in told:
            by_variant[section.label(row), row.status].append(row)
    sizes = {row.batch_size for row in section.rows}
    unavailable: dict[str, list[str]] = defaultdict(list)
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (label, status), rows in by_variant.items():
        reason = textwrap.shorten(str(section.why_unsound(rows[0])), MAX_REASON_LENGTH)
        at = f" at batch {listed(r.batch_size for r in rows)}" if len(rows) < len(sizes) else ""
        if status == "unavailable" and not at:
            unavailable[reason].append(label)
        elif status == "ok":
            names[f"{UNSOUND} ", f"{at}: {reason}"].append(label)
        else:
            names["", f" {FAULTS[status]}{at}: {reason}"].append(label)
    yield from (f"{mark}{listed(who)}{text.rstrip('.')}." for (mark, text), who in names.items())
    if unavailable:
        yield _unavailable(unavailable, anything_ran=bool(ran_variants(section)))


def _unavailable(by_reason: dict[str, list[str]], anything_ran: bool) -> str:
    """Names the variants that cannot run, with the reasons if those fit or are all there is."""
    parts = (f"{listed(who)} ({reason.rstrip('.')})" for reason, who in by_reason.items())
    if len(text := f"Unavailable: {'; '.join(parts)}.") <= WIDTH or not anything_ran:
        return text
    everyone = listed(name for who in by_reason.values() for name in who)
    return f"Unavailable: {everyone}; the report says why."
