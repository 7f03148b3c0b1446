"""Hold the pick for SmolLM2-135M against the engines in their own loops, on the CPU.

At batch 1 with 128 + 64 tokens, the pick must be sound, at most 5% slower than ONNX Runtime GenAI
and llama.cpp, and 2.5 times as fast as `dynamic-int8`. Its export must be within 10% of it. Each
engine's perplexity must be within 0.5% of a script's. It needs `scripts/setup.sh genai llamacpp`.
"""

import argparse
import itertools
import math
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from scipy.special import log_softmax

from benchmarks.exported_generation import export_against_row
from benchmarks.harness import finish, measured, planned
from photofinish.measure import rounds
from photofinish.measure.jobs import Job
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.text import ratio
from photofinish.request import Origin, Request
from photofinish.results import ranking, stats
from photofinish.results.schema import Interval
from photofinish.runs.server import start_server
from photofinish.scenarios.generation.specs import TOKENS_FILE, RowSpec
from photofinish.storage import cache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW, WINDOW, WINDOWS = 128, 64, 256, 8
PAIRS, ROUNDS, TIMEOUT_S = 8, 6, 3600


class GenAI:
    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime_genai as og

        config = og.Config(str(folder))
        options = f'{{"session_options": {{"intra_op_num_threads": {threads}}}}}'
        config.overlay(f'{{"model": {{"decoder": {options}}}}}')
        self._og, self._model = og, og.Model(config)

    def _generator(self, length: int) -> Any:
        settings = self._og.GeneratorParams(self._model)
        settings.set_search_options(max_length=length, min_length=length, do_sample=False)
        return self._og.Generator(self._model, settings)

    def generate(self, prompt: list[int]) -> None:
        (generator := self._generator(PROMPT + NEW)).append_tokens(prompt)
        for _ in range(NEW):
            generator.generate_next_token()

    def reader(self) -> Callable[[int], np.ndarray]:
        generator = self._generator(WINDOW)
        return lambda token: generator.append_tokens([token]) or generator.get_logits()[0, -1]


class LlamaCpp:
    def __init__(self, folder: Path, threads: int) -> None:
        import llama_cpp

        options = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
        self._model = llama_cpp.Llama(str(folder / "model.gguf"), flash_attn=True, **options)

    def generate(self, prompt: list[int]) -> None:
        self._model.reset()
        for _ in zip(range(NEW), self._model.generate(prompt, temp=0), strict=False):
            pass

    def reader(self) -> Callable[[int], np.ndarray]:
        import llama_cpp

        (model := self._model).reset()

        def read(token: int) -> np.ndarray:
            model.eval([token])
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            return np.ctypeslib.as_array(logits, (model.n_vocab(),))

        return read


class Peer:
    """Times and scores an engine through its own interface."""

    def __init__(self, folder: Path, spec: RowSpec) -> None:
        kind = LlamaCpp if (folder / "model.gguf").exists() else GenAI
        self._engine = kind(folder, spec.threads)
        self._text = np.load(spec.prepared.folder / TOKENS_FILE).tolist()

    def warm_up(self, calls: int | None = None) -> float:
        return self.timing(1, 1)[0]

    def timing(self, dropped: int, calls: int) -> list[float]:
        times_ms = []
        for _ in range(dropped + calls):
            start = time.perf_counter()
            self._engine.generate(self._text[:PROMPT])
            times_ms.append((time.perf_counter() - start) * 1e3)
        return times_ms[dropped:]


def perplexity(folder: Path, spec: RowSpec) -> float:
    peer, losses = Peer(folder, spec), []
    for start in range(0, WINDOWS * WINDOW, WINDOW):
        read, window = peer._engine.reader(), peer._text[start : start + WINDOW]
        losses += [-log_softmax(read(a))[b] for a, b in itertools.pairwise(window)]
    return math.exp(np.mean(losses))


def build_genai(precision: str, folder: Path) -> Path:
    """Runs the builder as its documentation does. In 4 bits it gets the method of our row."""
    options = ["hf_token=false", "prune_lm_head=true"]
    options += ["algo_config=k_quant_last"] if precision == "int4" else []
    places = ["-i", snapshot_download(MODEL, local_files_only=True), "-c", folder / "cache"]
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *places, "-o", folder]
    command += ["-p", precision, "-e", "cpu", "--extra_options", *options]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def speed_against(server: ForkServer, job: Job, folder: Path) -> Interval:
    """Takes fresh pairs of processes, since one process can be steadily slower than another."""
    ratios = []
    for _ in range(PAIRS):
        with (
            server.spawn() as script,
            rounds.load(server, job, server.call(job.build), TIMEOUT_S) as worker,
        ):
            ours = rounds.warm(worker)
            script.keep(Call("benchmarks.against_engines:Peer", (folder, *job.build.args)))
            ratios.append(
                stats.typical_ratio(*rounds.take_turns([rounds.warm(script), ours], ROUNDS))
            )
    return stats.ratio_interval(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file to score")
    parser.add_argument("--out", type=Path, help="keep every variant's rows in this file")
    args, lines = parser.parse_args(), []
    request = Request(
        models=(MODEL,),
        data=args.text,
        backends=("dynamic-int8", "onnx-fp32", "onnx-int*", "llamacpp-*"),
        batch_sizes=(1,),
        new_tokens=(NEW,),
        devices=("cpu",),
    )
    with start_server() as server, planned(server, request) as jobs, cache.scratch() as scratch:
        out = args.out or scratch / "run.json"
        results = measured(server, request, out, rounds=10)
        rows = {row.backend: (row, job) for row, job in zip(results.rows, jobs, strict=True)}
        best, job = rows[ranking.leaders(results.rows, results.finals, results.limits)[0].backend]
        state, (spec,) = ranking.state_of(best, results.limits), job.build.args
        gain = stats.paired_speedup(
            rows["dynamic-int8"][0].latency_ms.rounds, best.latency_ms.rounds
        )
        lines += [["the pick", f"{best.name}, {state}", state == "sound"]]
        lines += [["its speed ÷ that of dynamic-int8", ratio(gain), gain.value >= 2.5]]
        for name, (row, own) in rows.items():
            if name.startswith("onnx"):
                folder = build_genai(name.removeprefix("onnx-"), scratch / name)
            elif name.startswith("llamacpp"):
                folder = server.call(own.build).artifact
            else:
                continue
            found = server.call(
                Call("benchmarks.against_engines:perplexity", (folder, spec)), TIMEOUT_S
            )
            both = f"{row.quality.perplexity:.3f} against {found:.3f}"
            lines.append(
                [f"perplexity of {name}", both, abs(row.quality.perplexity / found - 1) <= 0.005]
            )
            if name in ("onnx-int8", "llamacpp-q8"):
                speed = speed_against(server, job, folder)
                cell = ratio(speed)
                lines.append(
                    [f"the pick's speed ÷ {name} in its own loop", cell, speed.value >= 1 / 1.05]
                )
        lines += export_against_row(server, best, job, Origin(results=results, path=out))
    finish(["SmolLM2-135M", "measured"], lines)


if __name__ == "__main__":
    main()
