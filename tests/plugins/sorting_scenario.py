"""A whole scenario in one file. It times NumPy's ways to sort, and checks that they agree."""

import contextlib
from dataclasses import dataclass, field

import numpy as np

from photofinish.options import shared
from photofinish.options.option import option
from photofinish.processes.remote import remote
from photofinish.results.schema import Quality
from photofinish.scenarios.scenario import Planner, Scenario

KINDS = ("quicksort", "mergesort")


@dataclass
class Prepared:
    name: str
    devices: list[str]
    scenario = "sorting"
    notes = ()
    fixed_batch_size = 1
    example_bytes = 0


@dataclass
class Sorting:
    kind: str
    values: np.ndarray
    ran: dict = field(default_factory=dict)
    scored_batches = 1

    def stage(self, batches):
        """There is one batch, and it is always in place."""

    def step(self):
        self.sorted = np.sort(self.values, kind=self.kind)

    def wait(self):
        """NumPy has finished when it returns."""

    def outputs(self):
        return [self.sorted[None]]


@remote
def open_workload(kind, length, artifact=None):
    return contextlib.nullcontext(Sorting(kind, np.random.default_rng(0).random(length)))


def judge(outputs, baseline, _):
    same = np.array_equal(outputs[0][:], baseline[0][:])
    return Quality(examples=1), None if same else "it sorts in another order"


def plan(prepared, sweep):
    from photofinish.measure.calls import nothing_to_build
    from photofinish.measure.jobs import Job, planned_row

    length = sweep.request.own_options["length"]
    for kind in KINDS:
        row = planned_row(
            None,
            id=kind,
            baseline_id=KINDS[0],
            params={"length": length},
            scenario=prepared.scenario,
            model=prepared.name,
            backend=kind,
            device="cpu",
            batch_size=1,
        )
        workload = open_workload(kind, length)
        yield Job(row=row, threads=1, build=nothing_to_build(), workload=workload, judge=judge)


SCENARIO = Scenario(
    name="sorting",
    command="sort",
    about="time NumPy's ways to sort",
    options={"timing": (*shared.TIMING, *shared.MACHINE)},
    own_options=[option("--length", "values to sort", type=int, default=1000, metavar="N")],
    prepare=lambda preparation: Prepared(preparation.name, ["cpu"]),
    planner=lambda: Planner(plan=plan, unbuilt=lambda name, *_: Prepared(name, ["cpu"])),
    default_model="random numbers",
)
