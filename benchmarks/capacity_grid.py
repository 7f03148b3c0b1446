"""Hold the setting that the capacity search chose against every setting of an exhaustive grid.

Each setting gets one trial at 10% above the choice's capacity. One that holds it is then searched
in full, just before the choice is searched again, since the machine drifts.
"""

import functools

from benchmarks.harness import finish
from benchmarks.searching import (
    DISTILBERT,
    file_parser,
    instead_of_searching,
    pool_of,
    winner_of,
)
from photofinish.report.text import figure
from photofinish.results.schema import Row
from photofinish.scenarios.capacity import candidates, load, rows
from photofinish.scenarios.capacity.search import Search

MARGIN, TRIAL_REQUESTS = 1.1, 1500


def race(chosen: Row, search: Search) -> None:
    def capacity(row: Row) -> float:
        with pool_of(search, row) as pool:
            return search.measure_on(pool, row).requests_per_s

    goal, tried, rivals = search.goal, 0, []
    rate = capacity(chosen)
    arrivals_s = load.poisson_arrivals(TRIAL_REQUESTS, 0) / (MARGIN * rate)
    for source in search.sound:
        for layout in candidates.settings_for(source, goal, search.cores):
            with search.exports.pool(source, layout) as pool:
                load.service_times_ms(pool, layout.batch_size, 0.2, min_batches=2)
                for setting in candidates.with_waits(layout, goal):
                    found = load.run_trial(pool, setting, arrivals_s, goal.max_p99_ms, 0.01)
                    tried += 1
                    if not found.overloaded:
                        rivals.append(rows.planned(source, setting, goal, None))
    lines = [[f"{tried} settings at {figure(MARGIN * rate)} a second", f"{len(rivals)} held", True]]
    for row in (each for each in rivals if each.id != chosen.id):
        theirs, ours = capacity(row), capacity(chosen)
        both = f"{figure(theirs)} against {figure(ours)}"
        lines.append([f"{row.name}, {row.group_label}", both, theirs <= MARGIN * ours])
    finish([f"against {chosen.name}, {chosen.group_label}", "requests/s"], lines)


if __name__ == "__main__":
    args = file_parser(__doc__).parse_args()
    winner = winner_of(args.results)
    options = {"data": args.reviews, "max_p99_ms": winner.params["max_p99_ms"], "device": "cpu"}
    options |= {"batch_sizes": (4, 16), "thorough": True, "iterations": 4}
    instead_of_searching(DISTILBERT, functools.partial(race, winner), args.results, **options)
