"""Export a capacity row, run it under Ray Serve on loopback, and time what Ray and HTTP add."""

import contextlib
import functools
import importlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import pandas

from benchmarks.harness import finish
from benchmarks.searching import file_parser, winner_of
from photofinish.report.text import figure
from photofinish.storage import cache

# The application runs on a Ray of its own, until its standard input closes.
SCRIPT = """
import sys, ray, app
from ray import serve
ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, log_to_driver=False)
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
serve.run(app.app)
print("ready", flush=True)
sys.stdin.read()
ray.shutdown()
"""
Post = Callable[[bytes], tuple[int, Any]]


@contextlib.contextmanager
def serving(export: Path) -> Iterator[Post]:
    """Yields a function that posts a body, and returns the status and the answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The first keeps Ray from reporting to its makers, and the second keeps it on loopback.
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", SCRIPT, str(port)]
    with subprocess.Popen(command, cwd=export, env=os.environ | quiet, **pipes) as ray:
        assert "ready\n" in iter(ray.stdout.readline, ""), "the application did not start"
        yield functools.partial(_post, port)


def _post(port: int, body: bytes) -> tuple[int, Any]:
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/", body)
        response = connection.getresponse()
        content = response.read()
        return response.status, json.loads(content) if response.status < 500 else content


def timed(function: Callable[[str], Any], texts: Sequence[str]) -> tuple[list[Any], list[float]]:
    answers, times_ms = [], []
    for text in texts:
        start = time.perf_counter()
        answers.append(function(text))
        times_ms.append((time.perf_counter() - start) * 1e3)
    return answers, times_ms


def main() -> None:
    args = file_parser(__doc__).parse_args()
    row = winner_of(args.results)
    table = pandas.read_csv(args.reviews, sep="\t", quoting=3)
    texts = max((table[name].astype(str) for name in table), key=lambda e: e.str.len().sum())[:500]
    with cache.scratch() as folder:
        command = ["photofinish", "pick", args.results, "--export", export := folder / "deploy"]
        subprocess.run([sys.executable, "-m", *command], check=True)
        sys.path.insert(0, str(export))
        predictor = importlib.import_module("predict").Predictor(row.params["threads"])
        right, own_ms = timed(lambda text: predictor.predict(text)[0], texts)
        with serving(export) as post, ThreadPoolExecutor(4 * row.params["instances"]) as clients:

            def ask(text: str) -> Any:
                return post(json.dumps(text).encode())[1]

            timed(ask, texts[:50])
            answers, served_ms = timed(ask, texts)
            start = time.perf_counter()
            crowded = list(clients.map(ask, list(texts) * 3))
            rate = len(crowded) / (time.perf_counter() - start)
    same = sum(map(str.__eq__, answers, right))
    alike = statistics.mean(ours == theirs for ours, theirs in zip(crowded, right * 3, strict=True))
    own, served = statistics.median(own_ms), statistics.median(served_ms)
    lines = [
        ["the same answers, one at a time", f"{same} of {len(right)}", same == len(right)],
        ["the same answers, from several clients", f"{alike:.1%}", alike >= 0.99],
        ["median ms, in process and served", f"{figure(own)} and {figure(served)}", True],
        [f"requests/s at most, where the row has {row.requests_per_s:g}", figure(rate), True],
    ]
    finish([f"{row.name}, {row.group_label}", "measured"], lines)


if __name__ == "__main__":
    main()
