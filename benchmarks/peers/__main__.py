"""Compare photofinish with optimum-benchmark and ONNX Runtime's benchmark script, on a CPU.

A cell is one backend at one batch size. For each model, every tool first measures the same cells
from empty caches, and its whole sweep is timed. Each peer then runs again. In every cell, its own
timing loop takes turns with photofinish's row of that backend and with the best sound row.
"""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import hf_hub_download
from tabulate import tabulate

from benchmarks.harness import finish, planned
from benchmarks.peers.environments import OPTIMUM, PEERS, Peer, install
from benchmarks.peers.running import environment, paused, wall_s
from benchmarks.peers.sweeps import BACKENDS, IMAGE, Sweep, optimum_benchmark
from photofinish.measure import rounds
from photofinish.measure.jobs import Job
from photofinish.processes.worker import ForkServer
from photofinish.report.text import figure, ratio
from photofinish.request import Request
from photofinish.results import ranking, stats
from photofinish.results.schema import Interval, Results, read_results
from photofinish.runs.server import start_server
from photofinish.storage.paths import cache_folder
from photofinish.system.machine import usable_cores
from photofinish.system.packages import versions

MODELS = {
    "resnet18": ("microsoft/resnet-18", None),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 64),
    "resnet50": ("microsoft/resnet-50", None),
}
# This launcher's parent spins, which spoils the latency, so only its sweep's time is used.
WITH_PROCESS_LAUNCHER = replace(
    OPTIMUM,
    name="optimum-benchmark, process launcher",
    commands=functools.partial(optimum_benchmark, launcher="process"),
)
MIN_SWEEP_SPEEDUP = 3
MAX_LATENCY_RATIO = 1.05
ROUNDS = 6
TIMEOUT_S = 600


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One cell of a peer. `same` and `best` divide our time by the peer's time.

    `same` uses our row of the same backend, and `best` uses our best sound row.
    """

    peer: str
    model: str
    backend: str
    batch_size: int
    theirs_ms: float
    ours_ms: float
    same: Interval
    best_backend: str
    best: Interval


def download(checkpoint: str, tokens: int | None) -> Path:
    """Fetch the files that all tools read, and return their folder."""
    reader = ("tokenizer_config.json", "vocab.txt") if tokens else ("preprocessor_config.json",)
    files = ("config.json", "model.safetensors", *reader)
    (folder,) = {Path(hf_hub_download(checkpoint, file)).parent for file in files}
    return folder


def sweep_ours(sweep: Sweep, request: Request, folder: Path) -> float:
    options = {
        "backends": ",".join(sweep.backends),
        "batch-sizes": ",".join(map(str, sweep.batch_sizes)),
        "input-shape": ",".join(map(str, request.input_shape or ())),
        "device": "cpu",
        "threads": sweep.threads,
        "warmup": sweep.warmup,
        "iterations": sweep.iterations,
        "examples": request.examples,
        "data": request.data,
        "final-pairs": 0,
        "out": folder / "rows.json",
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return wall_s(
        [sys.executable, "-m", "photofinish", "run", sweep.model, *flags], folder, Path.cwd()
    )


def sweep_theirs(peer: Peer, python: Path, sweep: Sweep, parent: Path) -> float:
    folder = Path(tempfile.mkdtemp(dir=parent))
    program = [python, "-c", f"import pkgutil; pkgutil.resolve_name({peer.main!r})()"]
    return sum(wall_s([*program, *c.arguments], folder) for c in peer.commands(sweep, folder))


def best_backends(results: Results) -> dict[int, str]:
    """Map each batch size to the backend of the sound row that photofinish ranks first."""
    for row in results.rows:
        if not row.latency_ms:
            sys.exit(f"photofinish's {row.name} is {row.status}: {row.reason}")
        if reason := ranking.why_unsound(row, results.limits):
            print(f"  not sound: {row.name} at batch {row.batch_size} {reason}")
    sizes = {row.batch_size for row in results.rows}
    groups = {size: [row for row in results.rows if row.batch_size == size] for size in sizes}
    return {
        size: ranking.leaders(rows, [], results.limits)[0].backend for size, rows in groups.items()
    }


def time_in_turns(
    server: ForkServer, theirs: rounds.Runner, jobs: Sequence[Job], warmup: int
) -> list[list[list[float]]]:
    """Return the samples of the peer's rounds, followed by those of each job."""
    with contextlib.ExitStack() as stack:
        runners = [theirs]
        for job in jobs:
            worker = rounds.load(server, job, server.call(job.build), TIMEOUT_S)
            runners.append(rounds.warm(stack.enter_context(worker), warmup))
        return rounds.take_turns(runners, ROUNDS)


def comparisons(
    model: str, sweep: Sweep, request: Request, pythons: dict[Peer, Path], parent: Path
) -> Iterator[Comparison]:
    best = best_backends(read_results(parent / "rows.json"))
    with start_server() as server, planned(server, request) as planned_jobs:
        jobs = {(job.row.backend, job.row.batch_size): job for job in planned_jobs}
        for peer, python in pythons.items():
            folder = Path(tempfile.mkdtemp(dir=parent))
            for command in peer.commands(sweep, folder):
                with paused(python, peer.main, command.arguments, folder) as process:
                    for backend, size in command.cells:
                        print(f"  {peer.name}: {backend} at batch {size}", file=sys.stderr)
                        ours_to_time = [jobs[b, size] for b in dict.fromkeys([backend, best[size]])]
                        with process.next_cell(sweep.warmup) as runner:
                            theirs, *ours = time_in_turns(
                                server, runner, ours_to_time, sweep.warmup
                            )
                        yield Comparison(
                            peer=peer.name,
                            model=model,
                            backend=backend,
                            batch_size=size,
                            theirs_ms=stats.latency(theirs).median,
                            ours_ms=stats.latency(ours[0]).median,
                            same=stats.paired_speedup(ours[0], theirs),
                            best_backend=best[size],
                            best=stats.paired_speedup(ours[-1], theirs),
                        )


def grouped(found: Sequence[Comparison], *fields: str) -> dict[tuple, list[Comparison]]:
    groups: dict[tuple, list[Comparison]] = {}
    for each in found:
        groups.setdefault(tuple(getattr(each, field) for field in fields), []).append(each)
    return groups


def latency_targets(found: Sequence[Comparison]) -> Iterator[list[object]]:
    for (peer, model, backend), cells in grouped(found, "peer", "model", "backend").items():
        overall = stats.ratio_interval([each.same.value for each in cells])
        claim = f"{model} {backend}: ours ÷ theirs at most {MAX_LATENCY_RATIO}"
        yield [peer, claim, ratio(overall), overall.value <= MAX_LATENCY_RATIO]
    for (peer, model, size), cells in grouped(found, "peer", "model", "batch_size").items():
        # Each cell was paired with the same row of ours, so the closest one is the peer's best.
        rival = max(cells, key=lambda each: each.best.value)
        claim = f"{model} batch {size}: our {rival.best_backend} ÷ their {rival.backend} under 1"
        yield [peer, claim, ratio(rival.best), rival.best.value < 1]


def show_cells(found: Sequence[Comparison]) -> None:
    lines = []
    for each in found:
        faster = "the peer" if each.same.low > 1 else "photofinish" if each.same.high < 1 else ""
        cell = [each.peer, each.model, each.backend, each.batch_size]
        lines.append(
            [*cell, figure(each.ours_ms), figure(each.theirs_ms), ratio(each.same), faster]
        )
    headers = ["peer", "model", "backend", "batch", "our ms", "their ms", "ours ÷ theirs", "faster"]
    show(headers, lines)


def show(headers: Sequence[str], lines: Sequence[Sequence[object]]) -> None:
    print(f"\n{tabulate(lines, headers, 'pipe', disable_numparse=True)}\n")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--environments", type=Path, default=cache_folder() / "peers", metavar="FOLDER")
    add("--models", nargs="+", choices=MODELS, default=["resnet18", "distilbert"])
    add("--backends", nargs="+", choices=BACKENDS[1:], default=BACKENDS[1:], help="beside eager")
    add("--batch-sizes", nargs="+", type=int, default=[1, 2, 4, 8], metavar="N")
    add("--warmup", type=int, default=2, metavar="N")
    add("--iterations", type=int, default=10, metavar="N")
    add("--examples", type=int, default=32, metavar="N", help="examples scored in each row")
    add("--sweeps-only", action="store_true", help="time only optimum-benchmark's and our sweeps")
    add("--images", type=os.path.abspath, metavar="PATH", help="as photofinish's --data")
    add("--texts", type=os.path.abspath, metavar="PATH", help="as photofinish's --data")
    return parser.parse_args()


def main() -> None:
    args, threads = parse(), usable_cores()
    peers = [OPTIMUM] if args.sweeps_only else PEERS
    pythons = {peer: install(peer, args.environments) for peer in peers}
    print("photofinish:", ", ".join(f"{name}-{version}" for name, version in versions().items()))
    print(
        f"{threads} threads, {args.warmup} warm-up and {args.iterations} timed calls a cell. "
        f"photofinish also scores up to {args.examples} examples; "
        "the peers check no outputs."
    )
    folders = {model: download(*MODELS[model]) for model in args.models}
    os.environ.update(environment(threads))
    seconds: dict[str, dict[str, float]] = {}
    found: list[Comparison] = []
    for index, (model, weights) in enumerate(folders.items()):
        checkpoint, tokens = MODELS[model]
        sweep = Sweep(
            model=weights,
            tokens=tokens,
            backends=(BACKENDS[0], *args.backends),
            batch_sizes=tuple(args.batch_sizes),
            threads=threads,
            warmup=args.warmup,
            iterations=args.iterations,
        )
        request = Request(
            models=(str(weights),),
            backends=sweep.backends,
            batch_sizes=sweep.batch_sizes,
            devices=("cpu",),
            data=args.texts if tokens else args.images,
            examples=args.examples,
            input_shape=(tokens,) if tokens else IMAGE,
            threads=threads,
        )
        print(f"{model}: {checkpoint}, inputs of {'×'.join(map(str, request.input_shape or ()))}")
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            os.environ["PHOTOFINISH_CACHE"] = str(folder / "cache")
            tools = {"photofinish": functools.partial(sweep_ours, sweep, request, folder)}
            for peer, python in pythons.items():
                tools[peer.name] = functools.partial(sweep_theirs, peer, python, sweep, folder)
            tools[WITH_PROCESS_LAUNCHER.name] = functools.partial(
                sweep_theirs, WITH_PROCESS_LAUNCHER, pythons[OPTIMUM], sweep, folder
            )
            for tool in reversed(tools) if index % 2 else tools:
                print(f"  {tool}: sweep", file=sys.stderr)
                seconds.setdefault(tool, {})[model] = tools[tool]()
            if args.sweeps_only:
                best_backends(read_results(folder / "rows.json"))
            else:
                found += comparisons(model, sweep, request, pythons, folder)
    times = [
        [tool, *(f"{s:.0f}" if s else "" for s in own.values())] for tool, own in seconds.items()
    ]
    show(["cold sweep, s", *folders], times)
    if found:
        print("ONNX Runtime's script has no ResNet and no OpenVINO, and warms up with one call.")
        show_cells(found)
    total_s = {tool: sum(own.values()) for tool, own in seconds.items()}
    sooner = total_s[WITH_PROCESS_LAUNCHER.name] / total_s["photofinish"]
    inline = total_s[OPTIMUM.name] / total_s["photofinish"]
    print(f"cold sweep, inline launcher: theirs ÷ ours is {figure(inline)}×\n")
    claim = f"cold sweep, process launcher: theirs ÷ ours at least {MIN_SWEEP_SPEEDUP}"
    lines = [[OPTIMUM.name, claim, f"{figure(sooner)}×", sooner >= MIN_SWEEP_SPEEDUP]]
    finish(["peer", "claim", "measured"], [*lines, *latency_targets(found)])


if __name__ == "__main__":
    main()
