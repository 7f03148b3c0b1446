"""Picks the winner among a model's rows within the user's limits, and says how sure that is."""

import dataclasses
import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from photofinish.errors import InputError
from photofinish.report import launches, metrics
from photofinish.report.doubts import doubts
from photofinish.report.sections import RowGroup, Section
from photofinish.report.tables import peak_mb, status_text
from photofinish.report.text import duration, figure, listed, one_line, ratio
from photofinish.report.verdict import baseline_in_words
from photofinish.report.views import answer_of, ranked_view
from photofinish.results import ranking
from photofinish.results.intervals import has_width
from photofinish.results.schema import Row


@dataclass(frozen=True, kw_only=True)
class PickOptions:
    objective: str | None = None
    batch_size: int | None = None
    device: str | None = None
    backends: Sequence[str] | None = None
    max_latency_ms: float | None = None
    max_p99_ms: float | None = None
    max_ttft_ms: float | None = None
    max_token_ms: float | None = None
    max_memory_mb: float | None = None
    rate: float | None = None


@dataclass(frozen=True, kw_only=True)
class Pick:
    """The choice among a model's rows. `row` is the winner, or None if no row meets the limits.

    The `tied` rows are too close to it to call. `lost` has each faster row with the reason why it
    lost. `doubts` say what the measurement cannot vouch for. `export` is the check of an export.
    `states` has the state of each row by its id, and `unchecked` says why the winner's quality
    was not checked, if it was not.
    """

    model: str
    setting: str = ""
    objective: str
    row: Row | None
    tied: list[Row]
    lost: list[tuple[Row, str]]
    doubts: list[str]
    export: dict[str, Any] | None = None
    states: Mapping[str, ranking.State] = dataclasses.field(default_factory=dict)
    unchecked: str | None = None
    _group: RowGroup | None = dataclasses.field(default=None, compare=False)
    _own_findings: Sequence[str] = dataclasses.field(default=(), compare=False)

    def __bool__(self) -> bool:
        return self.row is not None

    def __repr__(self) -> str:
        setting = f" ({one_line(self.setting)})" if self.setting else ""
        lines = [f"{one_line(self.model)}{setting}: {self.headline}", *self.findings]
        if self.lost:
            lines += ["", "Faster rows, and why each lost:" if self else "Why each row lost:"]
            lines += [f"  {describe(row)}: {one_line(reason)}" for row, reason in self.lost]
        if self.doubts:
            lines += ["", "In doubt:", *(f"  {one_line(doubt)}" for doubt in self.doubts)]
        return "\n".join(lines)

    @property
    def backend(self) -> str | None:
        return self.row.backend if self.row else None

    @property
    def batch_size(self) -> int | None:
        return self.row.batch_size if self.row else None

    @property
    def state(self) -> ranking.State | None:
        """The winner's state: "sound" or "not checked"."""
        return self.states.get(self.row.id) if self.row else None

    @property
    def headline(self) -> str:
        if self.row is None:
            return "no row meets the limits"
        best = "lowest latency" if self.objective == "latency" else "highest throughput"
        verb = "ties for" if self.tied else "has"
        return f"{row_title(self.row)} {verb} the {best} within the limits"

    @property
    def findings(self) -> list[str]:
        if self.row is None:
            return []
        row, quality = self.row, self.row.quality
        ties = [f"Too close to call with {listed(map(describe, self.tied))}."] if self.tied else []
        if self._own_findings:
            return [*map(one_line, self._own_findings), *self._quality_findings(row), *ties]
        facts = [_speed(row)]
        baseline = self._group.baseline if self._group else None
        notes = []
        if row.speedup and not row.is_baseline:
            mark = launches.MARK if self._group and launches.launch_bound(self._group) else ""
            named = f", {one_line(baseline_in_words(baseline))}" if baseline else ""
            facts.append(f"{ratio(row.speedup, mark)} as fast as the baseline{named}")
            notes = [launches.MEANING] if mark else []
        facts += [f"the first token after {figure(row.ttft_ms)} ms"] if row.ttft_ms else []
        facts += [f"{figure(row.token_ms.median)} ms for a further one"] if row.token_ms else []
        facts += [f"{duration(row.epoch_s)} an epoch"] if row.epoch_s else []
        if (peak := peak_mb(row)) and row.memory_mb:
            idle = f"{figure(row.memory_mb.idle)} MB for " if row.memory_mb.idle else ""
            facts.append(f"{figure(peak)} MB, on top of {idle}Python and its libraries")
        if quality and quality.cosine is not None:
            facts.append(f"cosine {quality.cosine:.4f}, output error {quality.output_error}")
        elif quality and (score := quality.deciding) and score.change:
            change = metrics.change_text(score, score.change.value)
            facts.append(f"{one_line(score.title)} {metrics.value_text(score)} ({change})")
        elif quality and quality.agreement is not None:
            facts.append(f"agrees with the baseline on {quality.agreement:.1%} of predictions")
            if quality.agreement < 1 and (loss := metrics.estimated_loss_text(quality)):
                facts.append(loss)
        return ["; ".join(facts) + ".", *notes, *self._quality_findings(row), *ties]

    def _quality_findings(self, row: Row) -> list[str]:
        found = []
        score = row.quality.deciding if row.quality else None
        change = score.change if score and not score.relative else None
        if score and change and has_width(change) and not row.is_baseline:
            interval = metrics.interval_text(score, change)
            found.append(
                f"The 95% interval on the change in {one_line(score.title)} is {interval}."
            )
        if divergence := metrics.kl_text(row.quality):
            found.append(f"Its {divergence}.")
        if self.unchecked:
            found.append(f"Its quality is not checked: {one_line(self.unchecked)}.")
        elif self.state:
            found.append(f"It is {self.state}: its quality was checked, and is within the limits.")
        return found

    def to_dict(self) -> dict[str, Any]:
        def brief(row: Row) -> dict[str, Any]:
            keys = ("id", "backend", "name", "device", "batch_size", "throughput")
            median = row.latency_ms and row.latency_ms.median
            more = {"median_ms": median, "state": self.states.get(row.id)}
            return {key: getattr(row, key) for key in keys} | more

        return {
            "model": self.model,
            "objective": self.objective,
            "backend": self.backend,
            "batch_size": self.batch_size,
            "state": self.state,
            "unchecked": self.unchecked,
            "row": self.row and dataclasses.asdict(self.row),
            "tied": [brief(row) for row in self.tied],
            "lost": [brief(row) | {"reason": reason} for row, reason in self.lost],
            "doubts": self.doubts,
            "export": self.export,
        }


def pick(section: Section, pick_options: PickOptions) -> Pick:
    """Picks a section's winner.

    Paired speed-ups and finals rank the rows of one batch size, and times decide between sizes.
    """
    objective = pick_options.objective or ranked_view(section).objectives[0]
    if answer := answer_of(section):
        if pick_options.objective == "latency":
            raise InputError("capacity is ranked by throughput; leave out --objective")
        objective = "throughput"
    elif pick_options.rate:
        raise InputError("--rate is for the rows of `photofinish capacity`; leave it out")
    groups = _wanted_groups(section, pick_options)
    rows = [row for group in groups for row in group.rows]
    group_of = {row.id: group for group in groups for row in group.rows}
    refusals = {row.id: why for row in rows if (why := _refusal(row, section, pick_options))}
    leaders = [
        ranking.leaders(
            [r for r in group.rows if r.id not in refusals], group.finals, section.limits
        )
        for group in groups
    ]

    def cost(row: Row) -> float:
        if answer:
            return 1 / row.requests_per_s if row.requests_per_s else math.inf
        if objective == "throughput" and row.throughput and "lengths" in row.params:
            return 1e3 / row.throughput
        size = row.samples if objective == "throughput" else 1
        return row.latency_ms.median / size if row.latency_ms else math.inf

    leaders = sorted(filter(None, leaders), key=lambda rows: cost(rows[0]))
    winner = leaders[0][0] if leaders else None
    tied, lost = [], rows
    if winner:
        near = (row for others in leaders[1:] for row in others)
        tied = leaders[0][1:] + [row for row in near if cost(row) <= cost(winner) * ranking.CLOSE]
        if answer:
            others = (row for row in rows if row is not winner and row.id not in refusals)
            tied = [row for row in others if ranking.holds_as_much(row, winner)]
        ahead = (row for row in rows if cost(row) < cost(winner) or _outruns(row, winner))
        lost = [row for row in ahead if row not in tied]
    return Pick(
        model=section.model,
        setting=section.setting,
        objective=objective,
        row=winner,
        tied=tied,
        lost=[
            (row, refusals.get(row.id) or _outranked(row, group_of[row.id], refusals, section))
            for row in sorted(lost, key=cost)
        ],
        doubts=list(doubts(winner, rows, section, bool(pick_options.max_p99_ms))) if winner else [],
        states={row.id: section.state(row) for row in rows},
        unchecked=section.why_unchecked(winner) if winner else None,
        _group=group_of[winner.id] if winner else None,
        _own_findings=answer.findings(section, winner, pick_options.rate)
        if answer and winner
        else (),
    )


def row_title(row: Row) -> str:
    return one_line(f"{row.name} on {row.device} at {row.group_label}")


def describe(row: Row) -> str:
    return f"{row_title(row)} ({_speed(row)})" if row.latency_ms else row_title(row)


def _speed(row: Row) -> str:
    median = _median_ms(row)
    if row.requests_per_s is not None:
        return f"{figure(row.requests_per_s)} requests/s"
    if row.decode_tokens_per_s:
        return f"{figure(median)} ms, decoding {figure(row.decode_tokens_per_s)} tokens/s"
    return f"{figure(median)} ms, {figure(row.samples * 1e3 / median)} samples/s"


def _wanted_groups(section: Section, pick_options: PickOptions) -> list[RowGroup]:
    groups = [
        group
        for group in section.groups
        if pick_options.batch_size in (None, group.rows[0].batch_size)
        and pick_options.device
        in (None, group.rows[0].device, group.rows[0].device.partition(":")[0])
    ]
    if not groups:
        found = listed(f"{g.rows[0].batch_size} on {g.rows[0].device}" for g in section.groups)
        raise InputError(f"{section.model} was measured at batch {found}; ask for one of those")
    names = {row.backend for row in section.rows}
    if pick_options.backends and not any(_is_allowed(name, pick_options) for name in names):
        raise InputError(
            f"{section.model} was run on {listed(sorted(names))}; ask for one of those"
        )
    return groups


def _is_allowed(backend: str, pick_options: PickOptions) -> bool:
    patterns = ("*" if each == "all" else each for each in pick_options.backends or ["all"])
    return any(fnmatch.fnmatch(backend.lower(), each.lower()) for each in patterns)


def _refusal(row: Row, section: Section, pick_options: PickOptions) -> str | None:
    """Says why the row cannot be picked. A row fails a limit on a figure that it lacks."""
    if reason := section.why_unsound(row):
        return reason if row.status == "ok" else f"{status_text(row)}: {reason}"
    if not _is_allowed(row.backend, pick_options):
        return "is not among the backends asked for"
    if (latency := row.latency_ms) is None:
        return "has no time"
    if row.requests_per_s == 0:
        alone = f"{figure(latency.p99)} ms" if latency.p99 else "too high"
        return f"it holds no traffic; with one request at a time, its p99 is {alone}"
    tail = "p99 latency" if latency.p99 else "slowest call, which stands in for an unknown p99,"
    p99 = latency.p99 or max(map(max, latency.rounds), default=None)
    if row.capacity and pick_options.max_p99_ms != row.params.get("max_p99_ms"):
        # Under another limit than the search had, every trial at the row's rate must keep it.
        p99 = max((e.p99_ms for e in row.trials if e.rate == row.capacity.value), default=p99)
    on_gpu = section.from_older_log and row.device != "cpu"
    logged = row.memory_mb.max_allocated if on_gpu and row.memory_mb else None
    checks = (
        ("median latency", latency.median, pick_options.max_latency_ms, "ms"),
        (tail, p99, pick_options.max_p99_ms, "ms"),
        ("time to the first token", row.ttft_ms, pick_options.max_ttft_ms, "ms"),
        (
            "time per token",
            row.token_ms.median if row.token_ms else None,
            pick_options.max_token_ms,
            "ms",
        ),
        ("peak memory", peak_mb(row) or logged, pick_options.max_memory_mb, "MB"),
    )
    for name, value, limit, unit in checks:
        if limit is not None and (value is None or value > limit):
            found = "unknown" if value is None else f"{figure(value)} {unit}"
            return f"its {name} is {found}, and the limit is {limit:g} {unit}"
    return None


def _outruns(row: Row, winner: Row) -> bool:
    if row.baseline_id != winner.baseline_id or not (row.speedup and winner.speedup):
        return False
    by_time = row.replays_graph and winner.replays_graph
    return row.speedup.value > winner.speedup.value and not by_time


def _outranked(row: Row, group: RowGroup, refusals: Mapping[str, str], section: Section) -> str:
    """Says why a row that is within the limits, and looks faster than the winner, is not chosen."""
    rivals = {each.id: each for each in group.rows if each.id not in refusals}
    for final in group.finals:
        if row.id in (final.first, final.second) and final.winner in rivals.keys() - {row.id}:
            return f"lost the final, a tie-break, to {rivals[str(final.winner)].name}"
    leaders = ranking.leaders(list(rivals.values()), group.finals, section.limits)
    graphs = (each for each in rivals.values() if each.replays_graph and row.replays_graph)
    if _median_ms(quickest := min(graphs, key=_median_ms, default=row)) < _median_ms(row):
        return f"{quickest.name} takes less time, which decides between CUDA graphs"
    return f"it ranks behind {leaders[0].name} at its batch size" if leaders else "it cannot win"


def _median_ms(row: Row) -> float:
    return row.latency_ms.median if row.latency_ms else math.inf
