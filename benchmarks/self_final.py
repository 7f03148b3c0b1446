"""A variant meets itself in the final. It may be called different once in ten times at most."""

from benchmarks.harness import device_parser, finish, planned
from photofinish.measure.heat import Effort
from photofinish.measure.rounds import run_final
from photofinish.processes.worker import ForkServer
from photofinish.report.text import ratio
from photofinish.request import BASELINE, Request


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--times", type=int, default=40)
    args = parser.parse_args()
    request = Request(
        models=("digits",), backends=(BASELINE,), batch_sizes=(16,), devices=(args.device,)
    )
    effort = Effort()
    different = 0
    with ForkServer() as server, planned(server, request) as (job,):
        for _ in range(args.times):
            final = run_final(server, job, job, effort.final_pairs, effort.timeout_s)
            different += final.winner is not None
            print(ratio(final), "different" if final.winner else "too close to call", flush=True)
    what = f"digits, {BASELINE} at batch 16, against itself"
    line = [what, f"{different} of {args.times}", different <= args.times / 10]
    finish(["final", "called different"], [line])


if __name__ == "__main__":
    main()
