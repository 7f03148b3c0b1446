"""Puts the findings of a section into sentences."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from photofinish.report import launches, metrics
from photofinish.report.sections import Section, eligible_variant
from photofinish.report.steps import MIN_GAIN, diagnoses
from photofinish.report.tables import UNSOUND, peak_mb, smallest, status_text
from photofinish.report.text import escape, figure, listed, span
from photofinish.report.views import ranked_view
from photofinish.results import ranking
from photofinish.results.intervals import has_width
from photofinish.results.schema import Row


def conclusions(section: Section) -> str:
    """Lists the findings that go beyond the verdict, in markdown."""
    return "\n".join(f"- {topic}. {escape(text)}" for topic, text in findings(section))


def findings(section: Section) -> list[tuple[str, str]]:
    topics = {
        "Diagnosis": diagnoses,
        "Batch size": _searches,
        "Memory": _memory,
        "Quantization": _quantization,
        "Pruning": _pruning,
    }
    found = ((topic, text) for topic, find in topics.items() for text in find(section))
    return list(dict.fromkeys(found))


def reasons(section: Section) -> list[str]:
    """Says why rows have no figure or cannot win. Variants with the same reason share a line."""

    def reason(row: Row) -> str | None:
        if row.status != "ok":
            state = status_text(row)
        elif ranking.needs_real_data(row, section.limits):
            state = f"{UNSOUND} needs real data"
        else:
            state = f"{UNSOUND} not sound"
        return (why := section.why_unsound(row)) and f"{state}: {why}"

    return _by_reason(section, reason)


def unchecked(section: Section, beyond_verdict: bool = False) -> list[str]:
    """Names the rows that can win although their quality was not checked, with the reasons.

    `beyond_verdict` leaves out the reasons that the verdict gives for the winners.
    """
    told = {group.unchecked for group in section.groups} if beyond_verdict else set()

    def reason(row: Row) -> str | None:
        why = section.why_unchecked(row)
        return f"not checked: {why}" if why and why not in told else None

    return _by_reason(section, reason)


def row_warnings(section: Section, briefly: bool = False) -> list[str]:
    """Returns each distinct warning of the section's rows once, with the rows that have it.

    A brief one names only the variants, and none if it concerns all that ran.
    """
    ran = {section.label(row) for row in section.rows if row.latency_ms}
    sizes: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in section.rows:
        for warning in dict.fromkeys(row.warnings):
            sizes[warning][section.label(row)].append(row.batch_size)
    found = []
    for warning, by_label in sizes.items():
        labels = defaultdict(list)
        for label, batches in by_label.items():
            labels[listed(batches)].append(label)
        rows = "; ".join(f"{listed(who)} at batch {at}" for at, who in labels.items())
        if briefly and ran <= by_label.keys():
            found.append(warning)
        else:
            found.append(f"{warning} This concerns {listed(by_label) if briefly else rows}.")
    return found


def _by_reason(section: Section, reason_of: Callable[[Row], str | None]) -> list[str]:
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row in section.rows:
        if reason := reason_of(row):
            sizes[section.label(row), reason].append(row.batch_size)
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (label, reason), batches in sizes.items():
        names[listed(batches), reason].append(label)
    return [f"{listed(who)} at batch {at}, {reason}" for (at, reason), who in names.items()]


def _searches(section: Section) -> Iterator[str]:
    for search in section.searches:
        yield (
            f"On {search.device}, the knee is at {search.knee:,}, from where larger batches add "
            f"little to the baseline's throughput. The largest that ran is {search.largest:,}; "
            f"{search.limit}."
        )


def _memory(section: Section) -> Iterator[str]:
    measured = [group for group in section.groups if smallest(section, group)]
    for group in {group.rows[0].device: group for group in measured}.values():
        row = smallest(section, group)[0]
        text = (
            f"On {row.device} at batch {row.batch_size}, the {eligible_variant([section])} that "
            f"takes least is {row.name}, with {figure(peak_mb(row) or 0)} MB"
        )
        if not row.is_baseline and group.baseline and (baseline := peak_mb(group.baseline)):
            text += f" against the baseline's {figure(baseline)} MB"
        yield f"{text}."


def _quantization(section: Section) -> Iterator[str]:
    by_variant = defaultdict(list)
    for row in section.rows:
        quantized = row.ran.get("precision") in ("int8", "fp8", "int4") and not row.pruning
        if quantized and row.speedup and row.quality:
            by_variant[section.label(row)].append(row)
    if ranked_view(section).scored and not by_variant:
        yield "No quantized variant was measured."
    winners = [group.leaders[0] for group in section.groups if group.leaders]
    for name, rows in by_variant.items():
        # The verdict gives the speed and the quality of a variant that wins wherever it ran.
        text = "" if all(row in winners for row in rows) else _trade_off(section, name, rows)
        share = rows[0].ran.get("quantized_share")
        if isinstance(share, float) and share < 0.5:
            precision = rows[0].ran["precision"].upper()
            whose = "its" if text else f"{name}'s"
            text += f" Only {share:.1%} of {whose} weights are {precision}."
        if text:
            yield text.lstrip()


def _trade_off(section: Section, name: str, rows: Sequence[Row]) -> str:
    """Words a variant's speed and cost in quality. `reasons` says if that keeps it from winning."""
    speedups = [row.speedup.value for row in rows if row.speedup]
    mark = launches.MARK if launches.marked_rows(section) & {row.id for row in rows} else ""
    text = f"{name} runs at {span(speedups, lambda v: f'{figure(v)}×')}{mark} the baseline's speed"
    text += _quality_cost(rows, section.random_weights)
    return f"{text}; it is sound." if all(section.state(r) == "sound" for r in rows) else f"{text}."


def _pruning(section: Section) -> Iterator[str]:
    """Compares each pruned row with the unpruned row of its variant, which has its baseline."""
    measured = [row for row in section.rows if row.speedup and row.status == "ok"]
    by_name = {(row.baseline_id, row.name): row.speedup for row in measured}
    by_pruning = defaultdict(list)
    for row in (row for row in measured if row.pruning):
        by_pruning[row.pruning].append(row)
    for pruning, rows in by_pruning.items():
        sparsity = rows[0].ran.get("sparsity")
        text = f"Asked for {pruning}, it takes out "
        text += f"{sparsity:.1%} of the weights" if isinstance(sparsity, float) else "weights"
        alone = [row for row in rows if row.backend == rows[0].backend]
        text += f"{_quality_cost(alone, section.random_weights)}. "
        gains = [
            f"{section.label(row).replace(row.name, row.backend)} "
            f"{figure(row.speedup.value / unpruned.value)}× at batch {row.batch_size}"
            for row in rows
            if row.speedup
            and (unpruned := by_name.get((row.baseline_id, row.backend)))
            and has_width(row.speedup)
            and row.speedup.low > unpruned.high * MIN_GAIN
        ]
        nothing = "Nothing got faster: no pruned row is clearly ahead of its unpruned twin."
        yield text + (f"Faster than unpruned: {listed(gains)}." if gains else nothing)


def _quality_cost(rows: Sequence[Row], random_weights: bool) -> str:
    qualities = [row.quality for row in rows if row.quality]
    cosines = [quality.cosine for quality in qualities if quality.cosine is not None]
    if cosines and not random_weights:
        return f" with a cosine similarity of {span(cosines, '{:.4f}'.format)}"
    scores = filter(None, (quality.deciding for quality in qualities))
    if changes := [(score, score.change) for score in scores if score.change]:
        score, worst = max(changes, key=lambda pair: pair[0].loss(pair[1].value))
        text = f" and changes {score.title} by {metrics.change_text(score, worst.value)} at worst"
        if has_width(worst):
            text += f" (95% interval {metrics.interval_text(score, worst)})"
        return text
    agreements = [quality.agreement for quality in qualities if quality.agreement is not None]
    if agreements and not random_weights:
        return (
            f" and agrees with the baseline on {span(agreements, '{:.1%}'.format)} of predictions"
        )
    return ""
