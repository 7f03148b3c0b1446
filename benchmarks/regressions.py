"""Check that `compare` passes an unchanged model and flags 15% more work, nine times in ten."""

import itertools
from pathlib import Path

from benchmarks import stacks
from benchmarks.harness import device_parser, finish, measured
from photofinish.report import compare
from photofinish.request import BASELINE, Origin, Request
from photofinish.runs.rematch import rematch
from photofinish.runs.server import start_server
from photofinish.storage import cache

PERCENT, PAIRS = 5, 8


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--rematches", type=int, default=2)
    args = parser.parse_args()
    with start_server() as server, cache.scratch() as folder:

        def measure(function: str, out: Path) -> Origin:
            request = Request(
                models=(f"{stacks.__file__}:{function}",),
                backends=(BASELINE,),
                batch_sizes=(1,),
                devices=(args.device,),
                input_shape=stacks.SHAPES[args.device],
                examples=4,
            )
            return Origin(results=measured(server, request, out), path=out)

        def flagged(old: Origin, new: Origin, with_rematch: bool) -> bool:
            pairs = compare.matched(old.results, new.results)
            rematched = rematch(pairs, [old, new], PAIRS, server) if with_rematch else None
            (change,) = compare.changes(old.results, new.results, PERCENT, rematched)
            print(change.time, change.regressions, change.unsure, flush=True)
            return bool(change.regressions)

        names = ("twenty", "twenty_three")
        runs = [[measure(n, folder / f"{n}-{i}.json") for n in names] for i in range(args.runs)]
        usual, slower = zip(*runs, strict=True)
        cases = {
            "the same model": list(itertools.permutations(usual, 2)),
            "15% more work": list(itertools.product(usual, slower)),
        }
        lines = []
        for with_rematch, (case, pairs) in itertools.product((False, True), cases.items()):
            if flags := [
                flagged(*pair, with_rematch)
                for pair in pairs[: args.rematches if with_rematch else None]
            ]:
                right = flags.count(case != "the same model")
                how = "--rematch" if with_rematch else "the files alone"
                lines.append(
                    [case, how, f"{sum(flags)} of {len(flags)}", right >= 0.9 * len(flags)]
                )
    finish(["new run", "from", "flagged"], lines)


if __name__ == "__main__":
    main()
