"""Holds finals: two close rows are timed against each other in fresh pairs of workers."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from photofinish.errors import OutOfTime, RowFailure
from photofinish.measure import rounds
from photofinish.measure.builds import Builds
from photofinish.measure.jobs import Job
from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.processes.worker import ForkServer
from photofinish.results import ranking, stats
from photofinish.results.schema import Final, Limits, Row
from photofinish.results.writer import ResultFile

MAX_FINALS_PER_GROUP = 3
# A pair takes turns for this long: in a final of a fixed size, and in one that stops when settled.
PAIR_BUDGET_MS, SEQUENTIAL_PAIR_BUDGET_MS = 1000.0, 200.0
# A shared CPU changes speed within tens of milliseconds, which only such short turns cancel.
TURN_MS, AFTER_SWITCH_MS, MAX_ROUNDS = 5.0, 2.0, 100


def hold_finals(
    jobs: Mapping[str, Job],
    builds: Builds,
    server: ForkServer,
    file: ResultFile,
    options: MeasureOptions,
    progress: Progress,
) -> None:
    """Times a group's leader against each close rival. The winner of a final is the next leader."""
    rows = [file.rows[row_id] for row_id in jobs]
    met = [{final.first, final.second} for final in file.finals if final.first in jobs]
    while options.final_pairs != 0 and len(met) < MAX_FINALS_PER_GROUP:
        leaders = ranking.leaders(rows, file.finals, file.limits)
        rivals = [row for row in leaders[1:] if {leaders[0].id, row.id} not in met]
        if not rivals or (not options.final_pairs and _is_outrun(leaders[0], rows, file.limits)):
            return
        leader, rival = leaders[0], rivals[0]
        met.append({leader.id, rival.id})
        progress.show(f"final of {leader.name} against {rival.name}", leader)
        try:
            file.add_final(run_final(server, jobs[leader.id], jobs[rival.id], options, builds))
        except OutOfTime:
            return
        except RowFailure as failure:
            progress.note(f"The final could not be held, so both stay in the lead: {failure}")


def _is_outrun(leader: Row, rows: Sequence[Row], limits: Limits) -> bool:
    """Tells whether a clearly faster row only awaits real data. A final would then help nobody."""
    return any(
        row.id in leader.slower_than and ranking.needs_real_data(row, limits) for row in rows
    )


def run_final(
    server: ForkServer,
    first: Job,
    second: Job,
    options: MeasureOptions,
    builds: Builds | None = None,
) -> Final:
    """Times two rows against each other, with one ratio from each pair of fresh workers."""
    sides = [
        (job, (builds or Builds(server, options.timeout_s)).get(job)) for job in (first, second)
    ]
    budget_ms = PAIR_BUDGET_MS if options.final_pairs else SEQUENTIAL_PAIR_BUDGET_MS

    def ratio(pair: int) -> float:
        direction = -1 if pair % 2 else 1
        with contextlib.ExitStack() as stack:
            runners = [
                rounds.warm(
                    stack.enter_context(rounds.load(server, job, built, options.timeout_s)),
                    requests=job.requests,
                )
                for job, built in sides[::direction]
            ]
            if first.row.device == "cpu":
                runners = [
                    replace(each, turn_ms=TURN_MS, after_switch_ms=AFTER_SWITCH_MS)
                    for each in runners
                ]
            of_first, of_second = rounds.take_turns(
                runners, 2, budget_ms, max_rounds=MAX_ROUNDS, same_core=True
            )[::direction]
        return stats.typical_ratio(second.row.per_batch(of_second), first.row.per_batch(of_first))

    if options.final_pairs:
        return in_two_stages(first.row.id, second.row.id, ratio, options.final_pairs)
    return until_settled(first.row.id, second.row.id, ratio)


def until_settled(first: str, second: str, ratio: Callable[[int], float]) -> Final:
    """Times pairs until one row has won, or until neither can be much faster than the other.

    The interval is wide enough to hold at every look, so stopping early does not mislead.
    """
    ratios = list(map(ratio, range(stats.MIN_SEQUENTIAL_PAIRS)))
    while True:
        final = stats.decide_final(first, second, ratios, stats.repeated_interval(ratios))
        if stats.is_settled(final):
            return final
        ratios = [*ratios, ratio(len(ratios))]


def in_two_stages(first: str, second: str, ratio: Callable[[int], float], pairs: int) -> Final:
    """Times a fixed number of pairs, and as many again if they disagree.

    That depends on their spread and not on who leads, so it gives a lucky row no second chance
    (Stein's two-stage procedure).
    """
    ratios = list(map(ratio, range(pairs)))
    if not stats.disagree(ratios):
        return stats.decide_final(first, second, ratios, stats.ratio_interval(ratios))
    ratios += map(ratio, range(pairs, 2 * pairs))
    return stats.decide_final(first, second, ratios, stats.trimmed_interval(ratios))
