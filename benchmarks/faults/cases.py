"""Each case makes one thing go wrong at a site, and says what came of it."""

import contextlib
import json
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.faults.model import build
from benchmarks.faults.sites import MODEL, OPTIONS, ROWS, Ended, Site
from photofinish.results.schema import MAX_FILE_MB, MB, read_results

REFUSAL_S = 30


def faulty_worker(site: Site, fault: str) -> str:
    timeout = ["--timeout=20"] * (fault == "hangs")
    assert site.end(site.start_run(*timeout, FAULT=fault)).status == 0
    statuses = Counter(row.status for row in read_results(site.out).rows)
    assert (statuses["ok"] == ROWS) == (fault == "floods its output"), statuses
    assert site.resume() >= ROWS // 2
    return ", ".join(f"{count} {status}" for status, count in statuses.items())


def whole_run_s(site: Site) -> float:
    return site.end(site.start_run()).seconds


def stopped(site: Site, number: signal.Signals, after_s: float) -> str:
    """A run that ends before its signal has shown nothing, so another is stopped sooner."""
    run = site.start_run()
    with contextlib.suppress(subprocess.TimeoutExpired):
        run.wait(after_s)
        site.end(run)
        return stopped(Site(site.folder / "sooner"), number, 0.8 * after_s)
    run.send_signal(number)
    assert site.end(run).status in (130, -number, 0)
    return f"{site.resume()} kept"


def full_disk(site: Site, folder: Path) -> str:
    """It fills once two rows are finished."""
    with _mounted(folder, "size=16m"):
        run = site.start_run()
        before = _until(run, "2/6")
        with contextlib.suppress(OSError), (folder / "ballast").open("wb", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))
        ended = site.end(run, before)
        assert "No space left" in ended.errors, ended.errors
        (folder / "ballast").unlink()
        return f"exit {ended.status}, {site.resume()} kept"


def read_only(site: Site) -> str:
    with _mounted(site.out.parent, "ro"):
        ended = site.end(site.start_run())
    assert "Preparing" not in ended.errors
    return _refused(ended, "Read-only")


def truncated_cache(site: Site) -> str:
    site.resume()
    files = [each for each in site.cache.glob("artifacts/*/*") if each.name != "manifest.json"]
    for file in files:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    site.out.unlink()
    site.resume()
    assert files
    assert not any(row.build_cached for row in site.finished()[1:3])
    return f"{len(files)} files made again"


def shared_cache(site: Site) -> str:
    other = site.folder / "other.json"
    runs = site.start_run(), site.start_run("--out", other)
    runs[1].wait()
    assert [site.end(each).status for each in runs] == [0, 0]
    assert [row.status for row in read_results(other).rows] == ["ok"] * site.resume()
    return "both whole"


def shared_file(site: Site) -> str:
    """The second has another cache, as another user would."""
    before = _until(first := site.start_run(), "Preparing")
    second, start = site.start_run(PHOTOFINISH_CACHE=str(site.folder / "another")), time.monotonic()
    errors = second.communicate()[1]
    refused = _refused(Ended(second.returncode, errors, time.monotonic() - start), "another run")
    assert (site.end(first, before).status, site.resume()) == (0, ROWS)
    return refused


def no_network(site: Site) -> str:
    """Every case runs without one. Here a model needs it, and the run's other model does not."""
    run = site.start("run", MODEL, "nobody/absent", *OPTIONS, "--out", site.out)
    ended = site.end(run)
    assert site.resume() == ROWS
    return _refused(ended, "check the name and the network", within_s=120)


def mixing(site: Site, what: str) -> str:
    site.resume()
    words = {
        "weights": ["--weights", weights := site.folder / "weights.pt"],
        "data": ["--data", data := site.folder / "data.npz"],
        "cpu": [],
    }
    torch.save(build().state_dict(), weights)
    np.savez(data, input=np.random.default_rng(1).random((16, 8), np.float32))
    if what == "cpu":
        document = json.loads(site.out.read_bytes())
        document["machines"]["m1"]["cpu"] = "another"
        site.out.write_text(json.dumps(document))
    before = site.out.read_bytes()
    ended = site.end(site.start_run("--resume", *words[what]))
    assert site.out.read_bytes() == before
    return _refused(ended, what)


def past_limit(site: Site, limit: str) -> str:
    (photos := site.folder / "photos/cat").mkdir(parents=True)
    Image.new("1", (12_000, 12_000)).save(photos / "vast.png")
    with (vast := site.folder / "vast.json").open("wb") as file:
        file.truncate(MAX_FILE_MB * MB + 1)
    run, sizes = ["run", "cnn", "--out", site.out], ",".join(map(str, range(1, 5000)))
    words, stated = {
        "batch size": ([*run, "--batch-sizes=65537"], "65536"),
        "input size": ([*run, "--input-shape=3,60000,60000"], "67,108,864"),
        "image pixels": ([*run, "--data", photos.parent], "100,000,000"),
        "rows in a plan": ([*run, "--backends=all", f"--batch-sizes={sizes}"], "20,000"),
        "result file": (["report", vast], "512"),
    }[limit]
    return _refused(site.end(site.start(*words)), stated)


def _refused(ended: Ended, cause: str, within_s: float = REFUSAL_S) -> str:
    assert ended.status == 2, ended.errors[-600:]
    assert cause in ended.errors.splitlines()[-1], ended.errors[-600:]
    assert ended.seconds < within_s, f"after {ended.seconds:.0f} s"
    return f"refused after {ended.seconds:.1f} s"


def _until(run: subprocess.Popen[str], words: str) -> str:
    told = ""
    while words not in told:
        told += (line := run.stderr.readline() if run.stderr else "")
        assert line, told
    return told


@contextlib.contextmanager
def _mounted(folder: Path, options: str) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
