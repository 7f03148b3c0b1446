"""Lists the rows that a run would measure, for `--dry-run`, without building any model."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from photofinish.report.text import one_line
from photofinish.request import Request
from photofinish.runs import calls
from photofinish.runs.planning import asked_sizes
from photofinish.runs.plugin_names import names
from photofinish.runs.server import start_server
from photofinish.scenarios.scenario import Scenario, Sweep
from photofinish.scenarios.table import SCENARIOS


class Line(NamedTuple):
    scenario: str
    model: str
    variant: str
    device: str
    case: str


def table(lines: Sequence[Line]) -> str:
    """Lays the lines out by hand, since tabulate takes over a second for 10,000 of them."""
    shown = functools.cache(one_line)
    cells = [Line._fields, *(list(map(shown, line)) for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def lines_of(request: Request) -> Iterator[Line]:
    """Plans each model's rows as a run does, with a stand-in for the model."""
    known = names()
    devices = list(dict.fromkeys(known["auto"] if d == "auto" else d for d in request.devices))
    for name, scenario in dict(_model(each, request) for each in request.models).items():
        planner = scenario.planner()
        prepared = planner.unbuilt(name, request, devices, known["variants"])
        sizes = asked_sizes(prepared, request)
        if searched := request.batch_sizes == "auto":
            sizes = {device: [1] for device in sizes}
        for job in planner.plan(prepared, Sweep(request=request, threads=1, sizes=sizes)):
            row, case = job.row, planner.case_of(job.row)
            case = case.replace("batch 1", "batch auto") if searched else case
            yield Line(row.scenario, row.model, row.name, row.device, case)
        if second := scenario.second_stage:
            for device in devices:
                yield Line(scenario.name, name, "(searched)", device, second.case_of(request))


def _model(name: str, request: Request) -> tuple[str, Scenario]:
    """Gives the name and scenario of a model's rows. Only a plain word can be checked here."""
    scenario = SCENARIOS[request.scenario]
    is_path_or_id = re.search("[/:.]", name) or Path(request.folder or ".", name).exists()
    if found := names()["models"].get(name.lower()):
        name, is_language_model = found
        if is_language_model and scenario.for_language_models and not request.outputs:
            scenario = SCENARIOS[scenario.for_language_models]
    elif name != scenario.default_model and not is_path_or_id:
        with start_server() as server:
            server.call(calls.check(request))
    return name, scenario
