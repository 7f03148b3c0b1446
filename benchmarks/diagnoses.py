"""Check the diagnosis of five models with known bottlenecks. Advice must help the first two."""

from pathlib import Path

from benchmarks.harness import device_parser, finish, measured
from photofinish.report.text import ratio
from photofinish.request import Request
from photofinish.runs.server import start_server

PLANTED = Path(__file__).with_name("planted.py")
# Each case holds a function of planted.py, the expected diagnosis, the batch size, and the number
# of rows in an example on a CPU and on a GPU.
CASES = [
    ("slow_loader", "input", 32, None),
    ("tiny", "launch", 1, (1, 1)),
    ("products", "compute", 8, (256, 2048)),
    ("element_wise", "bandwidth", 8, (256, 4096)),
    ("many_weights", "optimizer", 1, (1, 1)),
]
MUST_HELP = ("input", "launch")


def main() -> None:
    device, lines = device_parser(__doc__).parse_args().device, []
    with start_server() as server:
        for name, bound, batch_size, rows in CASES:
            request = Request(
                models=(f"{PLANTED}:{name}",),
                backends=("eager-fp32",),
                batch_sizes=(batch_size,),
                devices=(device,),
                input_shape=rows and (rows[device == "cuda"], 8),
                scenario="training",
            )
            found = measured(server, request, finals=False).rows[0].diagnosis
            tried = [each for each in found.advice if each.gain and not each.failure]
            helps = any(each.gain.low > 1 for each in tried)
            advice = "; ".join(f"{each.action}: {ratio(each.gain)}" for each in tried)
            met = found.bound == bound and (helps or bound not in MUST_HELP)
            lines.append([name, found.bound, "; ".join(found.evidence), advice, met])
    finish(["case", "bound by", "evidence", "advice"], lines)


if __name__ == "__main__":
    main()
