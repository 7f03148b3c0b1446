"""Explains the words of a verdict, with the baseline and the limits that the report has."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from photofinish.report.page_tables import state_in_words
from photofinish.report.sections import Section
from photofinish.report.text import listed
from photofinish.report.verdict import baseline_in_words
from photofinish.results import ranking
from photofinish.results.schema import METRIC_LIMITS, Limits, Quality, Row

STATES = {
    "sound": "Its quality was checked and is within the limits.",
    "not checked": "It can win, but nothing shows its quality.",
    "needs real data": "It cannot win on stand-in data, but real data could confirm it.",
    "not sound": "It is past a limit, so it cannot win.",
}
BASELINE = "The unoptimized model, whose speed and answers each variant is compared with."
LIMITS = "How much quality a variant may lose and still win."
FINAL = "A tie-break: variants that are close in speed are timed again in fresh processes."


def terms(sections: Sequence[Section]) -> dict[str, list[str]]:
    """Returns the sentences that explain each term. A state that no row has is not explained."""
    rows = ((section, row) for section in sections for row in section.rows)
    states = {state_in_words(section, row) for section, row in rows if row.latency_ms}
    ran = [section for section in sections if any(row.latency_ms for row in section.rows)]
    return {
        "The baseline": [BASELINE, *_by_model(ran, _baseline)],
        "The limits": [LIMITS, *_by_model(ran, _limits)],
        **{state.capitalize(): [text] for state, text in STATES.items() if state in states},
        "The final": [FINAL],
    }


def _by_model(sections: Sequence[Section], words: Callable[[Section], str]) -> list[str]:
    """Returns one sentence for each distinct wording, which names its models if there are more."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    names = [section.name for section in sections]
    for section, name in zip(sections, names, strict=True):
        where = f" on {section.hardware(section.devices[0])}" if names.count(name) > 1 else ""
        found[words(section)][name + where] = None
    if len(found) == 1:
        return [f"Here {text}." for text in found]
    return [f"For {listed(owners)}, {text}." for text, owners in found.items()]


def _baseline(section: Section) -> str:
    found = {baseline_in_words(group.baseline): None for group in section.groups if group.baseline}
    return f"it is {' or '.join(found)}" if found else "it was not measured"


def _limits(section: Section) -> str:
    rows = {row.name: row for row in section.rows if row.status == "ok" and row.quality}
    clauses = {
        _clause(name, row.quality, section.limits): None
        for row in rows.values()
        for name in _applied(row, section.limits)
        if row.quality
    }
    return listed(clauses) if clauses else "none applies, since no score can show a loss"


def _applied(row: Row, limits: Limits) -> Iterator[str]:
    """Names the limits that apply to a row, which are those that can rule it out on their own."""
    loosest: dict[str, Any] = {
        name: -math.inf if name.startswith("min_") else math.inf for name in ranking.FIGURE_NAMES
    }
    if not ranking.why_unsound(row, loose := replace(limits, **loosest)):
        for name, value in loosest.items():
            if ranking.why_unsound(row, replace(loose, **{name: -value})):
                yield name


def _clause(name: str, quality: Quality, limits: Limits) -> str:
    metrics = {own: metric for metric, own in METRIC_LIMITS.items()}
    if metric := (metrics | {"max_metric_drop": quality.deciding_name}).get(name):
        score, limit = quality.scores[metric], ranking.metric_limit(metric, quality, limits)
        change = "fall" if score.higher_is_better else "rise"
        return f"{score.title} may {change} by at most {ranking.limit_text(score, limit)}"
    limit = getattr(limits, name)
    if name == "min_agreement":
        return f"at least {limit * 100:g}% of predictions must agree with the baseline's"
    bound = "least" if name.startswith("min_") else "most"
    return f"the {ranking.FIGURE_NAMES[name]} must be at {bound} {limit:g}"
