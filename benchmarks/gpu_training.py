"""Train ResNet50's default variants on a GPU. The best must be twice as fast as eager FP32."""

import argparse
from pathlib import Path

from benchmarks.harness import finish, measured
from photofinish.report.sections import sections
from photofinish.report.text import ratio
from photofinish.request import Request
from photofinish.runs.server import start_server

REQUEST = Request(
    models=("resnet50",),
    batch_sizes=(128,),
    devices=("cuda",),
    random_weights=True,
    scenario="training",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keep the rows in this file")
    out = parser.parse_args().out
    with start_server() as server:
        (section,) = sections(measured(server, REQUEST, out, finals=False, advice=False))
    best = section.groups[0].leaders[0]
    finish(
        ["best variant", "speed-up"], [[best.name, ratio(best.speedup), best.speedup.value >= 2]]
    )


if __name__ == "__main__":
    main()
