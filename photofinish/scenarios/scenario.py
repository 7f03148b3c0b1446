"""What a scenario tells the shared code. Help, refusals, row limits and dry runs come from it."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from photofinish.interfaces import Variant
from photofinish.options.option import Option, Sections
from photofinish.request import BATCH_SIZES, PlannedVariant, Request
from photofinish.results.schema import Limits, Machine, Row

if TYPE_CHECKING:
    from photofinish.measure.jobs import Job
    from photofinish.measure.options import MeasureOptions
    from photofinish.measure.progress import Progress
    from photofinish.processes.remote import Call
    from photofinish.processes.worker import ForkServer
    from photofinish.results.writer import ResultFile

REQUESTS_FILE = "requests.pkl"


class Prepared(Protocol):
    """What the shared code reads of a model that a scenario has prepared."""

    scenario: ClassVar[str]

    @property
    def name(self) -> str: ...

    @property
    def devices(self) -> list[str]: ...

    @property
    def notes(self) -> Sequence[str]: ...

    @property
    def fixed_batch_size(self) -> int | None: ...

    @property
    def example_bytes(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """One model to prepare. Its files go into `folder`, which lasts while its rows run.

    With `keeps_requests`, the user's items are stored there as a pickled list in `REQUESTS_FILE`.
    """

    name: str
    request: Request
    devices: Sequence[str]
    machine: Machine
    folder: Path
    for_export: bool = False
    keeps_requests: bool = False


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """What a model's rows are planned for: the batch `sizes` on each device, and their settings."""

    request: Request
    threads: int
    sizes: Mapping[str, Sequence[int]]
    request_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Draft:
    """What is known of an export once its files are written: its model's paths, and warnings."""

    import_path: list[str]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Exporter:
    """The remote calls that write an export's files, check its answers and describe it.

    `trial` gives the source that tries out a row's `predict` in a fresh process. That source calls
    `answered()` after its first answer, and has the run's folder as `scratch`. `trial` may refuse
    the row. `finding` words the result of `verify`.
    """

    pack: Callable[[Any, Path, Path, list[str]], Call[Draft]]
    trial: Callable[[Row], str]
    verify: Callable[[Any, Row, bool], Call[dict[str, Any]]]
    describe: Callable[[Path, Row, Machine, Machine, dict[str, Any]], Call[None]]
    finding: Callable[[Mapping[str, Any]], str]


@dataclass(frozen=True, kw_only=True)
class Planner:
    """The part of a scenario that the parent needs once a run has started."""

    # Plans a prepared model's jobs, with each baseline before its variants.
    plan: Callable[[Any, Sweep], Iterable[Job]]
    # Stands in for the prepared model in a dry run, from its name, the request, the devices and
    # the plug-ins' variants.
    unbuilt: Callable[[str, Request, Sequence[str], Mapping[str, Variant]], Prepared]
    # Says in words what tells a row's group from the others in a dry run.
    case_of: Callable[[Row], str] = lambda row: row.group_label
    # The keys of `params` that may differ between one model's rows, or that only describe them.
    varying_params: tuple[str, ...] = ()
    # Gives the reason for each limit on a figure that no row of the prepared model will have.
    unusable_limits: Callable[[Any], Mapping[str, str]] = lambda _: {}
    # May refuse the prepared model, in a worker that has not built it.
    check_in_worker: Callable[[Any], Call[None]] | None = None
    # Computes a row's shares of its ceilings again, given a function that measures one.
    with_ceilings: Callable[[Row, Callable[[str], float]], Row] | None = None
    # Adds the figures that depend on several finished rows.
    finish: Callable[[Sequence[Job], ResultFile], None] = lambda *_: None
    # Gives the remedies for a diagnosed job, each with a row of the run or a job to try.
    remedies: Callable[..., Iterable[tuple[str, Row | Job]]] = lambda *_: ()
    exporter: Exporter | None = None


@dataclass(frozen=True, kw_only=True)
class FirstStage:
    """A model's measured `rows`, with all that a second stage needs in order to add its own.

    `folder` is that of the model's preparation, and `pack` writes a row's export into a new folder.
    """

    request: Request
    request_id: str
    rows: Sequence[Row]
    folder: Path
    pack: Callable[[Row, Path], Draft]
    server: ForkServer
    file: ResultFile
    options: MeasureOptions
    progress: Progress


@dataclass(frozen=True, kw_only=True)
class SecondStage:
    """The part of a scenario that builds on another one's rows, which are measured first."""

    # Says in words what a request searches for, in a dry run.
    case_of: Callable[[Request], str]
    first_options: Callable[[MeasureOptions], MeasureOptions]
    # Tells whether the first stage needs a planned row, given those that it has measured.
    is_worth_measuring: Callable[[Row, Sequence[Row], Request, Limits], bool]
    measure: Callable[[FirstStage], None]
    # Adds a row's own files to the export of the row that it is based on.
    add_to_export: Callable[[Row, Path], None]


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A kind of measurement, with its command. Every command reads this, so it imports little."""

    name: str
    command: str
    about: str
    options: Sections
    # Builds the model and its data. It runs in a worker, and imports PyTorch only there.
    prepare: Callable[[Preparation], Prepared]
    # Imports the planner, which may need SciPy.
    planner: Callable[[], Planner]
    # Imports what this scenario's workers need, once, in the fork server.
    preload: Callable[[], object] = lambda: None
    # Gives the variants that a prepared model runs in, whose libraries the server then imports.
    planned_variants: Callable[[Any], Sequence[PlannedVariant]] = lambda _: ()

    # Options that `Request` has no field for. Their values are in its `own_options`.
    own_options: Sequence[Option] = ()
    # The parser takes these options so that they can be refused by name. The help hides them.
    refused_options: Sequence[Option] = ()
    # Refuses options that contradict each other, before anything is imported.
    check_options: Callable[[argparse.Namespace], None] = lambda _: None
    # Refuses unknown variants, given the names of the backends' variants. It imports no PyTorch.
    check_variants: Callable[[Request, Iterable[str]], object] = lambda *_: None
    # The fields of a request whose values multiply its rows, beside models and devices.
    swept: tuple[str, ...] = ("batch_sizes",)
    batch_sizes: tuple[int, ...] = BATCH_SIZES
    # `--batch-sizes auto` starts at this size, and on a GPU may go on however long a call takes.
    min_batch_size: int = 1
    searches_until_gpu_is_full: bool = False
    # The name that the rows get if the command names no model. Without it, a model is needed.
    default_model: str | None = None
    # The scenario that takes over where this command is given a language model.
    for_language_models: str | None = None
    second_stage: SecondStage | None = None

    # Gives the processes of the request's largest row.
    max_processes: Callable[[Request], int] = lambda _: 1
    # Under torchrun, gives a further rank's call from rank 0's order, the rank and its own model.
    follow_order: Callable[[dict[str, Any], int, Any], Call[None]] | None = None
    # Stores a Python caller's loss, optimizer, data and labels in a folder, for the workers.
    hand_over: Callable[[dict[str, Any], Any, Any, Path], None] | None = None
    # May refuse the prepared copy of a module that lives in the caller's process.
    check_live_module: Callable[[Any, Any], None] | None = None
