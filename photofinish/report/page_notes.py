"""The sentences that the HTML report puts around its verdicts and tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from photofinish.report import conclusions, launches
from photofinish.report.disturbances import warnings
from photofinish.report.doubts import doubts
from photofinish.report.markdown import OWN_ROUNDS
from photofinish.report.order import RankedSection
from photofinish.report.page_tables import CURRENCY, place_of, state_in_words
from photofinish.report.pick import PickOptions, pick
from photofinish.report.sections import RowGroup, Section
from photofinish.report.setting import title
from photofinish.report.text import counted, figure, listed
from photofinish.report.views import ranked_view
from photofinish.results.ranking import STAND_INS

BEST = {"latency": "the lowest latency", "throughput": "the highest throughput{rate}"}
UNTIMED = ("failed", "oom", "timeout")
# A doubt repeats the verdict if both give one of these reasons why quality is not checked.
UNCHECKED = ("weights are random", "older log", "how a run converges", *STAND_INS)


def best_group(section: Section) -> int:
    """Returns the index of the group whose winner `pick` names."""
    winner = pick(section, PickOptions()).row
    found = (at for at, group in enumerate(section.groups) if winner in group.leaders[:1])
    return next(found, 0)


def overall(section: Section) -> Iterator[str]:
    """Says which batch size is best for each objective, and what its winner costs to run."""
    view, several = ranked_view(section), len(section.groups) > 1
    objectives: dict[str, list[str]] = defaultdict(list)
    costs = {}
    for objective in view.objectives:
        if row := pick(section, PickOptions(objective=objective)).row:
            place = row.group_label + (f" on {row.device}" if len(section.devices) > 1 else "")
            rate = f" ({figure(row.throughput)} samples/s)" if row.throughput else ""
            objectives[place].append(BEST[objective].format(rate=rate))
            if (cost := section.cost_per_million(row)) is not None:
                costs[place] = figure(cost) + (f" at {place}" if several else "")
    if several and objectives:
        text = "; ".join(f"{place} has {listed(best)}" for place, best in objectives.items())
        yield f"{text[0].upper()}{text[1:]}."
    if costs:
        yield f"A million {view.units} cost {listed(costs.values())}, {CURRENCY}."


def faster_but_unsound(section: Section) -> list[str]:
    """Names the variants that would have won somewhere, if they were within the limits."""
    found: dict[str, None] = {}
    for group in section.groups:
        if group.leaders and (best := group.leaders[0].latency_ms):
            faster = (r for r in group.rows if r.latency_ms and r.latency_ms.median < best.median)
            lost = (row for row in faster if state_in_words(section, row) == "not sound")
            found |= dict.fromkeys(map(section.label, lost))
    return list(found)


def winners_warnings(section: Section) -> list[str]:
    """Returns the warnings that a leader has. They concern what is shipped, so none is folded."""
    own = tuple(each for g in section.groups for row in g.leaders for each in row.warnings)
    return [text for text in conclusions.row_warnings(section) if text.startswith(own)]


def doubts_of(sections: Sequence[Section]) -> list[str]:
    """Returns each doubt and warning of the report once, apart from the winners' warnings."""
    owners: dict[str, dict[str, None]] = defaultdict(dict)
    for section in sections:
        for text in _doubts(section):
            owners[text][title(section)] = None
    everyone = len(set(map(title, sections)))
    return [
        text if len(names) == everyone else f"{'; '.join(names)}: {text}"
        for text, names in owners.items()
    ]


def reasons(section: Section) -> list[str]:
    """Says why rows failed, cannot win or are not checked, unless the verdict has said so."""
    groups = (replace(g, rows=[row for row in g.rows if not row.left_out]) for g in section.groups)
    kept = [group for group in groups if group.rows]
    failed = conclusions.reasons(replace(section, groups=kept)) if kept else []
    return failed + conclusions.unchecked(section, beyond_verdict=True)


def left_out(section: Section, group: RowGroup) -> str | None:
    if not (names := [row.name for row in group.rows if row.left_out]):
        return None
    rows = counted(len(names), "row")
    return f"{rows} at {place_of(section, group)} did not fit in the time budget: {listed(names)}."


def table_notes(section: RankedSection) -> Iterator[str]:
    """Explains the order and the marks of a section's charts and tables."""
    yield "The winner and its ties come first, in bold, and the rows that cannot win come last."
    if any(map(section.defies_figures, section.groups)):
        yield (
            "A better figure can stand lower: a final outranks a speed-up, a speed-up outranks a "
            "time that the machine's drift has moved, and CUDA graphs go by their own times."
        )
    if not section.from_older_log and not all(group.shares_rounds for group in section.groups):
        yield OWN_ROUNDS
    if any(row.latency_ms and section.why_unsound(row) for row in section.rows):
        yield "In the charts, † and × mark the rows that cannot win."
    if section.has_intervals and any(row.speedup for row in section.rows):
        yield "Under a speed-up stands its 95% interval."
    if launches.marked_rows(section):
        yield f"{launches.MARK} marks a speed-up over a baseline that waits for kernel launches."


def _doubts(section: Section) -> Iterator[str]:
    shown = winners_warnings(section)
    yield from (text for text in conclusions.row_warnings(section) if text not in shown)
    yield from warnings(section.groups)
    # Winners share most doubts, and some differ only in the figure after their colon.
    by_subject: dict[str, str] = {}
    for group in (group for group in section.groups if group.leaders):
        winner, alone = group.leaders[0], replace(section, groups=[group])
        said = {*winner.warnings, *warnings([group])}
        told = [phrase for phrase in UNCHECKED if phrase in (group.unchecked or "")]
        for text in doubts(winner, [], alone, p99_limited=False):
            if text not in said and not any(phrase in text for phrase in told):
                subject = text.partition(":")[0]
                by_subject[subject] = max(text, by_subject.get(subject, ""))
    yield from by_subject.values()
    rivals = (row for group in section.groups if group.leaders for row in group.rows)
    if untimed := [row for row in rivals if row.status in UNTIMED and not row.left_out]:
        names = listed(dict.fromkeys(map(section.label, untimed)))
        yield f"Some rows of {names} have no time, and might have been faster."
