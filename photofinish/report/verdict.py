"""Says in plain words what to ship, against what baseline, at what cost and how sure that is."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from photofinish.report import launches, metrics, real_data
from photofinish.report.launches import launch_bound
from photofinish.report.sections import RowGroup, Section
from photofinish.report.text import counted, figure, listed, one_line, ratio, shell_line, span
from photofinish.report.views import ranked_view, table_view
from photofinish.results import ranking
from photofinish.results.intervals import has_width
from photofinish.results.schema import KL, Quality, Row

PROGRAM = ("photofinish",)
FAULTS = {
    "wrong": "gave wrong answers",
    "unavailable": "cannot run here",
    "failed": "failed",
    "oom": "ran out of memory",
    "timeout": "ran out of time",
}
# A sentence that names more rows than fit in this many characters counts them instead.
MAX_NAMES_LENGTH = 40


@dataclass(frozen=True)
class Verdict:
    """A section's answer in plain text.

    The `lead` introduces the `choices`, one for each device and batch size. The last of the
    `remarks` introduces the `command`, if there is one, which holds photofinish's arguments.
    """

    lead: str
    choices: list[str]
    remarks: list[str]
    command: list[str]


def verdict_paragraphs(section: Section) -> list[str]:
    """Returns the verdict as plain text. A scenario that has no winner has no verdict."""
    if table_view(section):
        return []
    found = verdict_of(section)
    command = [shell_line([*PROGRAM, *found.command])] if found.command else []
    return [*map(one_line, [found.lead, *found.choices, *found.remarks]), *command]


def verdict_of(section: Section) -> Verdict:
    winners = [group.leaders[0] for group in section.groups if group.leaders]
    contenders = [row for g in section.groups for row in real_data.contenders(section, g)[:1]]
    command = real_data.command(section) if contenders else []
    remarks = [
        launches.MEANING if launches.marked_rows(section) else None,
        _quality(section, winners, advise=not contenders),
        _left_out(section),
        _contenders(section, contenders, command) if contenders else None,
    ]
    choices: dict[tuple[str, str], list[int]] = defaultdict(list)
    for group in section.groups:
        choices[group.rows[0].device, _choice(group)].append(group.rows[0].batch_size)
    lines = []
    for (device, text), sizes in choices.items():
        where = f" on {device}" if len(section.devices) > 1 else ""
        lines.append(f"Batch {listed(sizes)}{where}: {text}.")
    return Verdict(_lead(section, winners), lines, list(filter(None, remarks)), command)


def baseline_in_words(baseline: Row) -> str:
    described = str(baseline.params.get("baseline"))
    if described.startswith(f"{baseline.backend}, "):
        return f"{baseline.backend} ({described.partition(', ')[2]})"
    if eager := re.fullmatch(r"eager-(\w+)", baseline.name):
        return f"eager PyTorch in {eager[1].upper()}"
    return baseline.name


def _lead(section: Section, winners: Sequence[Row]) -> str:
    if not winners:
        return "No variant can be recommended."
    names = list(dict.fromkeys(row.name for row in winners))
    checked = not any(map(section.why_unchecked, winners))
    same = len(names) == 1 and len(winners) == len(section.groups)
    if same:
        answer = f"Ship {names[0]}" if checked else f"The winner is {names[0]}"
    else:
        answer = "What to ship" if checked else "Each batch size's winner"
    baseline = " or ".join({baseline_in_words(g.baseline): 0 for g in section.groups if g.baseline})
    baseline += " on the same device" if baseline and len(section.devices) > 1 else ""
    if speedups := [row.speedup for row in winners if row.speedup and not row.is_baseline]:
        interval = " (95% interval)" if any(map(has_width, speedups)) else ""
        opening = f"{answer}. Speed-up" if same else f"{answer}, and its speed-up"
        return f"{opening}{interval} over the baseline{baseline and f', {baseline}'}:"
    against = f"The baseline is {baseline}" if baseline else "There is no baseline"
    return f"{answer}. {against}." if same else f"{against}. {answer}:"


def _choice(group: RowGroup) -> str:
    if not group.leaders:
        return f"no winner, since {_why_no_winner(group)}"
    winner, baseline = group.leaders[0], group.baseline
    time, rate = _time(winner), ranked_view(winner).rate(winner)
    if winner.is_baseline:
        facts = ["the baseline itself", time]
    elif winner.speedup is None:
        facts = [time]
    elif baseline and launch_bound(group):
        facts = [f"{time} against {_time(baseline)}", ratio(winner.speedup, launches.MARK)]
    else:
        facts = [ratio(winner.speedup), time]
    clauses = [", ".join(filter(None, [winner.name, *facts, rate])), *_rivals(group)]
    if baseline and baseline.status != "ok":
        clauses.append(f"the baseline {_fault(baseline)}")
    elif winner.is_baseline and not group.has_speedups:
        clauses.append("no other variant was timed")
    return "; ".join(clauses)


def _time(row: Row) -> str:
    return f"{figure(row.latency_ms.median)} ms" if row.latency_ms else "no time"


def _fault(row: Row) -> str:
    return "did not fit in the time budget" if row.left_out else FAULTS[row.status]


def _why_no_winner(group: RowGroup) -> str:
    if (baseline := group.baseline) and baseline.status != "ok":
        return f"the baseline {_fault(baseline)}"
    if any(row.latency_ms for row in group.rows):
        return "no variant is within the limits on quality"
    return "no variant was timed"


def _rivals(group: RowGroup) -> Iterator[str]:
    """Says how sure the winner's lead is over the rows that came near it."""
    winner, *tied = group.leaders
    outcomes = {
        other: final.winner
        for final in group.finals
        for one, other in ((final.first, final.second), (final.second, final.first))
        if one == winner.id
    }
    rivals = {
        "too close to call with {}": [row for row in tied if row.id in outcomes],
        "close to {} (no tie-break)": [row for row in tied if row.id not in outcomes],
        "won a tie-break with {}": [row for row in group.rows if outcomes.get(row.id) == winner.id],
    }
    for phrase, rows in rivals.items():
        if rows:
            yield phrase.format(listed(row.name for row in rows))


def _quality(section: Section, winners: Sequence[Row], advise: bool) -> str | None:
    """Says what the winners cost in quality at worst, and whether that was checked."""
    others = [row for row in winners if not row.is_baseline]
    names = {row.name for row in others}
    subject = names.pop() if len(names) == 1 else "each winner"
    cost = _cost(section, others)
    unchecked: dict[str, list[Row]] = defaultdict(list)
    for row in winners:
        if reason := section.why_unchecked(row):
            unchecked[reason].append(row)
    if not unchecked:
        if winners and not others:
            return "Keeping the baseline costs no quality."
        return f"Quality: {subject} {cost}." if cost else None
    sentences = []
    for reason, rows in unchecked.items():
        where = "" if len(rows) == len(winners) else f" of {_named(section, rows)}"
        sentences.append(f"The quality{where} is not checked: {reason}.")
    if cost:
        sentences.append(f"So far, {subject} {cost}.")
    if advise and winners[0].dataset in ranking.STAND_INS and not section.random_weights:
        sentences.append("Give --data for a real check.")
    return " ".join(sentences)


def _cost(section: Section, rows: Sequence[Row]) -> str | None:
    """Words the worst figure among the rows that decides their quality, as a predicate."""
    qualities = [row.quality for row in rows if row.quality]
    if section.random_weights:
        errors = [each.output_error for each in qualities if each.output_error is not None]
        if not errors or not ranked_view(section).scored:
            return None
        return f"has an output error of {span(errors, '{:.2g}'.format)} (0 is identical)"
    if cosines := [each.cosine for each in qualities if each.cosine is not None]:
        return (
            f"keeps a cosine similarity of {min(cosines):.4f} or more with the baseline's outputs "
            f"(the limit is {section.limits.min_cosine:g})"
        )
    return _change(section, qualities) or _agreement(qualities)


def _change(section: Section, qualities: Sequence[Quality]) -> str | None:
    """Words the worst change in the deciding metric, and says if any interval passes its limit."""
    changes = [(q, s, s.change) for q in qualities if (s := q.deciding) and s.change]
    if not changes:
        return None
    quality, score, worst = max(changes, key=lambda each: each[1].loss(each[2].value))
    limit = ranking.metric_limit(str(quality.deciding_name), quality, section.limits)
    text = f"changes {score.title} by {metrics.change_text(score, worst.value)}"
    if any(change.value != worst.value for *_, change in changes):
        text += " at worst"
    if has_width(worst):
        text += f" (95% interval {metrics.interval_text(score, worst)})"
    if quality.examples:
        text += f" on {counted(quality.examples, ranked_view(section).scored or 'example')}"
    allowed = "loss" if score.higher_is_better else "rise"
    text += f"; a {allowed} of {ranking.limit_text(score, limit)} is allowed"
    ends = (end for *_, change in changes for end in (change.low, change.high))
    if max(map(score.loss, ends)) > limit + ranking.ROUNDING:
        text += ", and it takes more examples to rule out a larger one"
    if divergences := [each for each in qualities if metrics.kl_text(each)]:
        furthest = max(divergences, key=lambda each: each.scores[KL].value)
        text += f". Its {metrics.kl_text(furthest)}, and {section.limits.max_kl:g} is allowed"
    return text


def _agreement(qualities: Sequence[Quality]) -> str | None:
    shares = [each.agreement for each in qualities if each.agreement is not None]
    if not shares:
        return None
    text = f"agrees with the baseline on {span(shares, '{:.1%}'.format)} of predictions"
    loss = _worst_estimate(qualities) if min(shares) < 1 else None
    return f"{text} and {loss}" if loss else text


def _worst_estimate(qualities: Sequence[Quality]) -> str | None:
    worst = max(qualities, key=lambda each: each.estimated_loss.high if each.estimated_loss else -1)
    return metrics.estimated_loss_text(worst)


def _contenders(section: Section, rows: Sequence[Row], command: Sequence[str]) -> str:
    """Names the faster rows that only real data can confirm, and introduces the command."""
    names = list(dict.fromkeys(row.name for row in rows))
    text = f"{' or '.join(names)} is faster"
    if len(rows) < len(section.groups):
        text += f" at batch {listed(dict.fromkeys(row.batch_size for row in rows))}"
    if speedups := [row.speedup.value for row in rows if row.speedup]:
        marked = launches.marked_rows(section).intersection(row.id for row in rows)
        mark = launches.MARK if marked else ""
        text += f" ({span(speedups, lambda value: f'{figure(value)}×')}{mark})"
    qualities = [row.quality for row in rows if row.quality]
    shares = [each.agreement for each in qualities if each.agreement is not None]
    text += (
        f", but agrees on {span(shares, '{:.1%}'.format)} of predictions, where "
        f"{section.limits.min_agreement * 100:g}% is needed."
    )
    if loss := _worst_estimate(qualities):
        text += f" It {loss}."
    text += " Real data could confirm it"
    if not command:
        return f"{text}; pass your own examples and labels."
    if real_data.PLACEHOLDER in command:
        return f"{text}; put your labelled examples in place of {real_data.PLACEHOLDER}:"
    return f"{text}:"


def _left_out(section: Section) -> str | None:
    if not (rows := [row for row in section.rows if row.left_out]):
        return None
    if len(named := _named(section, rows)) > MAX_NAMES_LENGTH:
        named = f"{len(rows)} of {len(section.rows)} rows, which might be faster"
    return f"The time budget left out {named}; --resume measures the rest."


def _named(section: Section, rows: Sequence[Row]) -> str:
    sizes = defaultdict(list)
    for row in rows:
        sizes[section.label(row)].append(row.batch_size)
    return ", ".join(f"{label} at batch {listed(batches)}" for label, batches in sizes.items())
