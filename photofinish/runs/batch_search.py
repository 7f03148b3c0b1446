"""Finds the baseline's largest batch and the knee of its curve, for `--batch-sizes auto`."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil

from photofinish.errors import OutOfTime, RowFailure
from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.measure.clock import ROTATED_BATCHES
from photofinish.measure.jobs import Job
from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.processes.worker import ForkServer
from photofinish.report.text import figure
from photofinish.request import MAX_BATCH_SIZE, Request
from photofinish.results import stats
from photofinish.results.schema import MB, Probe, Search
from photofinish.results.writer import ResultFile
from photofinish.runs.planning import plan
from photofinish.scenarios.scenario import Prepared
from photofinish.scenarios.table import SCENARIOS

KNEE_SHARE = 0.9
LONGEST_CALL_S = 2.0
# Generating is slow at any size, so a call may always grow to this many times that of the least.
MIN_GROWTH = 3
# The gap between a size that runs and one that does not is halved this often.
REFINEMENTS = 3
# The host must hold a variant beside the baseline, and is never driven into running out.
HOST_SHARE = 0.4
OUT_OF_TIME = "the time budget allowed no larger one"


def searched_sizes(
    prepared: Prepared,
    request: Request,
    threads: int,
    server: ForkServer,
    file: ResultFile,
    measure_options: MeasureOptions,
    progress: Progress,
) -> dict[str, list[int]]:
    """Gives each device's smallest, knee and largest batch size.

    A search that is already in the file is not repeated.
    """
    scenario = SCENARIOS[prepared.scenario]
    sizes, least = {}, scenario.min_batch_size
    for device in prepared.devices:

        def baseline(size: int, device: str = device) -> Job:
            """Plans the baseline at one size, with the longest lengths if several are swept."""
            jobs = plan(prepared, request, threads, {device: [size]})
            return [each for each in jobs if each.row.is_baseline][-1]

        def probe(size: int, earlier: Sequence[Probe]) -> Probe:
            _refuse_if_too_large(job := baseline(size), prepared, earlier)
            return _probe(job, server, measure_options.timeout_s)

        place = (prepared.name, device, setting := baseline(1).row.setting)
        found = next((s for s in file.searches if (s.model, s.device, s.setting) == place), None)
        if found is None:
            progress.note(f"Searching batch sizes on {device}")
            patient = scenario.searches_until_gpu_is_full and device != "cpu"
            found = search(prepared.name, device, probe, least, patient)
            if found and found.limit == OUT_OF_TIME:
                # It is not stored, so that a resumed run searches again.
                progress.note(f"The time budget ended the search at batch {found.largest:,}.")
            elif found:
                file.searches.append(replace(found, setting=setting))
        sizes[device] = sorted({least, found.knee, found.largest}) if found else [least]
    return sizes


def search(
    model: str,
    device: str,
    probe: Callable[[int, Sequence[Probe]], Probe],
    least: int = 1,
    patient: bool = False,
) -> Search | None:
    """Doubles the size until `probe` fails or, unless `patient`, a call is too long."""
    probes: list[Probe] = []
    size, too_large, refinements = least, 0, 0
    limit = f"{MAX_BATCH_SIZE:,} is the most that is tried"
    while size <= MAX_BATCH_SIZE and refinements <= REFINEMENTS:
        try:
            probes.append(probe(size, probes))
        except OutOfTime:
            limit, refinements = OUT_OF_TIME, REFINEMENTS
            too_large = size
        except RowFailure as failure:
            too_large, limit = size, f"batch {size:,} is {failure.status}: {failure.reason}"
        if not probes:
            return None
        largest = probes[-1].batch_size
        longest_s = max(LONGEST_CALL_S, MIN_GROWTH * least / probes[0].throughput)
        if not (too_large or patient) and (call_s := largest / probes[-1].throughput) > longest_s:
            limit = f"larger ones may fit, but a call takes {figure(call_s)} s already"
            break
        size = (largest + too_large) // 2 if too_large else largest * 2
        refinements += bool(too_large)
        if size == largest:
            break
    best = max(each.throughput for each in probes)
    knee = next(each.batch_size for each in probes if each.throughput >= KNEE_SHARE * best)
    return Search(
        model=model, device=device, probes=probes, knee=knee, largest=largest, limit=limit
    )


def _probe(job: Job, server: ForkServer, timeout_s: float) -> Probe:
    if job.row.status != "ok":
        raise RowFailure("unavailable", str(job.row.reason))
    with rounds.load(server, job, server.call(job.build, timeout_s), timeout_s) as worker:
        runner = rounds.warm(worker)
        with worker.awake():
            call_ms = statistics.median(runner_in(worker).timing(0, 2 * runner.calls))
            memory = runner_in(worker).memory()
    throughput = stats.digits(job.row.batch_size * 1e3 / call_ms)
    return Probe(
        batch_size=job.row.batch_size, throughput=throughput, process_peak=memory.process_peak
    )


def _refuse_if_too_large(job: Job, prepared: Prepared, earlier: Sequence[Probe]) -> None:
    """Refuses a size whose memory, extrapolated from smaller ones, would crowd the host.

    A host that runs out of memory may kill any process.
    """
    size = job.row.batch_size
    needed_mb = size * ROTATED_BATCHES * prepared.example_bytes / MB
    if job.row.device == "cpu" and len(earlier) > 1:
        first, last = earlier[0], earlier[-1]
        growth = (last.process_peak or 0) - (first.process_peak or 0)
        needed_mb = max(needed_mb, (first.process_peak or 0) + growth * size / last.batch_size)
    if earlier and needed_mb > HOST_SHARE * (free_mb := psutil.virtual_memory().available / MB):
        raise RowFailure(
            "oom",
            f"it would take about {figure(needed_mb)} MB, over {HOST_SHARE:.0%} of the host's "
            f"{figure(free_mb)} MB that are free",
        )
