"""The faults. Each function causes one in a sandbox, and describes the outcome."""

import contextlib
import json
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.faults.model import build
from benchmarks.faults.sandbox import MODEL, OPTIONS, ROWS, Outcome, Sandbox
from photofinish.results.schema import MAX_FILE_MB, MB, read_results

REFUSAL_S = 30


def faulty_worker(sandbox: Sandbox, fault: str) -> str:
    timeout = ["--timeout=20"] if fault == "hangs" else []
    assert sandbox.end(sandbox.start_run(*timeout, FAULT=fault)).status == 0
    statuses = Counter(row.status for row in read_results(sandbox.out).rows)
    assert (statuses["ok"] == ROWS) == (fault == "floods its output"), statuses
    assert sandbox.resume() >= ROWS // 2
    return ", ".join(f"{count} {status}" for status, count in statuses.items())


def full_disk(sandbox: Sandbox, folder: Path) -> str:
    """Fill the output's disk after the first batch size, or the cache's before the builds."""
    with _mounted(folder, "size=16m"):
        run = sandbox.start_run()
        before = _until(run, "Preparing" if folder == sandbox.cache else "3/6")
        with contextlib.suppress(OSError), (folder / "ballast").open("wb", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))
        ended = sandbox.end(run, before)
        assert "No space left" in ended.errors, ended.errors
        (folder / "ballast").unlink()
        return f"exit {ended.status}, {sandbox.resume()} kept"


def read_only(sandbox: Sandbox) -> str:
    with _mounted(sandbox.out.parent, "ro"):
        ended = sandbox.end(sandbox.start_run())
    assert "Preparing" not in ended.errors
    return _refused(ended, "Read-only")


def truncated_cache(sandbox: Sandbox) -> str:
    sandbox.resume()
    files = [each for each in sandbox.cache.glob("artifacts/*/*") if each.name != "manifest.json"]
    for file in files:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    sandbox.out.unlink()
    sandbox.resume()
    assert files
    assert not any(row.build_cached for row in sandbox.finished()[1:3])
    return f"{len(files)} files made again"


def shared_cache(sandbox: Sandbox) -> str:
    other = sandbox.folder / "other.json"
    runs = sandbox.start_run(), sandbox.start_run("--out", other)
    runs[1].wait()
    assert [sandbox.end(each).status for each in runs] == [0, 0]
    assert [row.status for row in read_results(other).rows] == ["ok"] * sandbox.resume()
    return "both whole"


def shared_file(sandbox: Sandbox) -> str:
    """Start two runs on one file. The second has its own cache, as another user's run would."""
    before = _until(first := sandbox.start_run(), "Preparing")
    second, start = (
        sandbox.start_run(PHOTOFINISH_CACHE=str(sandbox.folder / "another")),
        time.monotonic(),
    )
    errors = second.communicate()[1]
    refused = _refused(Outcome(second.returncode, errors, time.monotonic() - start), "another run")
    assert (sandbox.end(first, before).status, sandbox.resume()) == (0, ROWS)
    return refused


def no_network(sandbox: Sandbox) -> str:
    """Run one model that needs a download and one that does not. No case has a network."""
    run = sandbox.start("run", MODEL, "nobody/absent", *OPTIONS, "--out", sandbox.out)
    ended = sandbox.end(run)
    assert sandbox.resume() == ROWS
    return _refused(ended, "check the name and the network", within_s=120)


def mixing(sandbox: Sandbox, what: str) -> str:
    """Resume a run with other weights, other data or another CPU, which must be refused."""
    sandbox.resume()
    words = {
        "weights": ["--weights", weights := sandbox.folder / "weights.pt"],
        "data": ["--data", data := sandbox.folder / "data.npz"],
        "cpu": [],
    }
    torch.save(build().state_dict(), weights)
    np.savez(data, input=np.random.default_rng(1).random((16, 8), np.float32))
    if what == "cpu":
        document = json.loads(sandbox.out.read_bytes())
        document["machines"]["m1"]["cpu"] = "another"
        sandbox.out.write_text(json.dumps(document))
    before = sandbox.out.read_bytes()
    ended = sandbox.end(sandbox.start_run("--resume", *words[what]))
    assert sandbox.out.read_bytes() == before
    return _refused(ended, what)


def past_limit(sandbox: Sandbox, limit: str) -> str:
    (photos := sandbox.folder / "photos/cat").mkdir(parents=True)
    Image.new("1", (12_000, 12_000)).save(photos / "vast.png")
    with (vast := sandbox.folder / "vast.json").open("wb") as file:
        file.truncate(MAX_FILE_MB * MB + 1)
    run, sizes = ["run", "cnn", "--out", sandbox.out], ",".join(map(str, range(1, 5000)))
    words, stated = {
        "batch size": ([*run, "--batch-sizes=65537"], "65536"),
        "input size": ([*run, "--input-shape=3,60000,60000"], "67,108,864"),
        "image pixels": ([*run, "--data", photos.parent], "100,000,000"),
        "rows in a plan": ([*run, "--backends=all", f"--batch-sizes={sizes}"], "20,000"),
        "cases in an estimate": (["estimate", "cnn", f"--batch-sizes={sizes}"], "256"),
        "denoising steps": (["run", "dit", "--steps=1001"], "1000"),
        "instances": (["capacity", "cnn", "--max-p99-ms=9", "--instances=257"], "256"),
        "result file": (["report", vast], "512"),
    }[limit]
    return _refused(sandbox.end(sandbox.start(*words)), stated)


def _refused(ended: Outcome, cause: str, within_s: float = REFUSAL_S) -> str:
    assert ended.status == 2, ended.errors[-600:]
    assert cause in ended.errors.splitlines()[-1], ended.errors[-600:]
    assert ended.seconds < within_s, f"after {ended.seconds:.0f} s"
    return f"refused after {ended.seconds:.1f} s"


def _until(run: subprocess.Popen[str], words: str) -> str:
    output = ""
    while words not in output:
        output += (line := run.stderr.readline() if run.stderr else "")
        assert line, output
    return output


@contextlib.contextmanager
def _mounted(folder: Path, options: str) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
