"""Runs `photofinish estimate`, which makes a row for each case from traces on fake tensors."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from photofinish.errors import InputError
from photofinish.estimation.calls import check_flags
from photofinish.estimation.estimator import SCENARIO, Estimator
from photofinish.estimation.tracing_worker import TracingWorker
from photofinish.measure.progress import Progress
from photofinish.processes.worker import ForkServer
from photofinish.request import Destination, Request
from photofinish.results.writer import ResultFile
from photofinish.runs.run import check, record
from photofinish.runs.server import load_for_estimates

MAX_TRACES = 256


def estimate(
    request: Request, destination: Destination, server: ForkServer, file: ResultFile
) -> Iterator[tuple[str, str]]:
    """Yields the scenario and each model's name as soon as its rows are in the file."""
    _refuse(request, destination)
    load_for_estimates(request, server)
    server.call(check_flags(request, destination))
    timed = destination.time_operators
    if request.devices == ("auto",) and (destination.gpu or not timed):
        request = replace(request, devices=("cuda",))
    # Only operator timing touches a GPU, even where there is one.
    names, devices, machine = check(
        request if timed else replace(request, devices=("cpu",)), server
    )
    (device,) = devices if timed else request.devices
    if timed and device != "cpu" and not machine.gpu:
        raise InputError("--time-operators needs the GPU itself; leave it out, or use --device cpu")
    file.set_machine(machine)
    request_id = None
    if price := destination.price_per_hour:
        # A report finds a row's price among the options of its request.
        request_id = record(replace(request, own_options={"price_per_hour": {"": price}}), file)
    estimator = Estimator(request, destination, device, machine, server)
    sweeps = (dict.fromkeys(each or [0]) for each in (request.seq_len, request.image_size))
    shaped = [
        replace(
            request, seq_len=(length,) if length else None, image_size=(side,) if side else None
        )
        for length, side in itertools.product(*sweeps)
    ]
    for name in names:
        with contextlib.closing(Progress()) as progress:
            progress.note(f"Estimating {name}")
            for each in shaped:
                with contextlib.closing(TracingWorker(name, each, server)) as tracing:
                    for row in estimator.rows(name, tracing, progress):
                        file.add_row(replace(row, request=request_id))
        yield SCENARIO, name


def _refuse(request: Request, destination: Destination) -> None:
    """Refuses options that contradict each other, and a sweep that is too large."""
    if destination.strategies and max(destination.world_sizes) == 1:
        raise InputError("--strategy needs several GPUs; add --world-sizes, such as 8")
    if len(request.devices) > 1 or (destination.gpu and request.devices == ("cpu",)):
        raise InputError("an estimate is for one device; give --device cpu, or --gpu NAME")
    sweeps = (
        *(request.batch_sizes, request.precisions, request.optimizers, request.seq_len),
        *(request.image_size, request.prompt_tokens, request.new_tokens, request.fused),
        *(request.checkpointing, request.channels_last),
    )
    if (count := math.prod(len(set(each or [0])) for each in sweeps)) > MAX_TRACES:
        raise InputError(f"that makes {count:,} cases, and {MAX_TRACES} is the most; sweep less")
