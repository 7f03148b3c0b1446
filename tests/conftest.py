import contextlib
import dataclasses
import functools
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import photofinish
from photofinish import registry
from photofinish.loading.sampling import choose
from photofinish.measure.paired_group import MeasureOptions
from photofinish.processes.worker import ENVIRONMENT, ForkServer
from photofinish.request import Destination, Request
from photofinish.results.schema import read_results
from photofinish.results.writer import open_result_file
from photofinish.runs.estimates import estimate
from photofinish.runs.run import check, jobs_for, run
from photofinish.scenarios.inference import workload

os.environ.update({k: v for k, v in ENVIRONMENT.items() if "TELEMETRY" in k})
# Tests run two at a time, and threads that spin while they wait would starve each other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]


def full_name(model):
    """A model named `:function` is one of `own_models.py`."""
    return f"{ROOT / 'tests/plugins/own_models.py'}{model}" if model.startswith(":") else model


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """An empty cache and home, and plug-ins installed as a user's would be: by entry point."""
    site = tmp_path_factory.mktemp("site")
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())
    for name, code in zip(("example_backend", "example_model"), examples, strict=True):
        (site / f"{name}.py").write_text(code)
    (info := site / "test_plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[photofinish.backends]\nfaulty = faulty_backends\nexample = example_backend\n"
        "[photofinish.models]\nexample = example_model\n"
    )
    paths = [site, ROOT / "tests/plugins", ROOT, os.environ.get("PYTHONPATH")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PHOTOFINISH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PHOTOFINISH_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, paths))))
        patch.delenv("PRETRAINED_MODEL_NAME", raising=False)
        yield


@pytest.fixture(scope="session")
def server(environment):
    with ForkServer() as server:
        yield server


@pytest.fixture
def measure(server, tmp_path):
    """A real run with few rounds."""
    files = (tmp_path / f"results-{index}.json" for index in itertools.count())

    def measure(model, *backends, out=None, timeout_s=300, final_pairs=0, via=server, **options):
        options = {"batch_sizes": (4,), "devices": ("cpu",), "examples": 16} | options
        counts = {key: options.pop(key, None) for key in ("warmup", "iterations", "profile")}
        counts |= {key: options.pop(key, False) for key in ("preflight", "force", "advice")}
        request = Request(models=(full_name(model),), backends=backends or None, **options)
        measure_options = MeasureOptions(
            min_rounds=2,
            row_budget_ms=0,
            final_pairs=final_pairs,
            timeout_s=timeout_s,
            conditions=False,
            **counts,
        )
        with open_result_file(out or next(files), resume=True) as file:
            list(run(request, measure_options, via, file))
        return read_results(file.path)

    return measure


@pytest.fixture
def estimated(server, tmp_path):
    """The rows of an estimate. Options that `Destination` has go there."""

    def estimated(model, **options):
        own = options.keys() & {each.name for each in dataclasses.fields(Destination)}
        destination = Destination(**{key: options.pop(key) for key in own})
        request = Request(models=(full_name(model),), **{"batch_sizes": (4,)} | options)
        with open_result_file(tmp_path / "estimate.json", overwrite=True) as file:
            list(estimate(request, destination, server, file))
        return read_results(file.path).rows

    return estimated


@pytest.fixture
def api(server, monkeypatch):
    """The package, with the session's fork server, which spares each test the imports."""
    monkeypatch.setattr("photofinish.api.ForkServer", lambda _: contextlib.nullcontext(server))
    monkeypatch.setattr(
        "photofinish.measure.paired_group.MeasureOptions",
        functools.partial(MeasureOptions, row_budget_ms=0),
    )
    return photofinish


@pytest.fixture
def build_context(server, tmp_path, monkeypatch):
    """What a variant builds from, here in the test and on the CPU, whatever its devices."""

    def build_context(model, variant, batch_size=16, **options):
        options |= {"backends": ("calibrated",), "batch_sizes": (batch_size,), "devices": ("cpu",)}
        request = Request(models=(full_name(model),), **options)
        (name,), devices, machine = check(request, server)
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (spec,) = jobs_for(name, request, devices, machine, server, folder)[0].build.args
        backend, target = workload.target_of(dataclasses.replace(spec, variant=variant))
        return workload.BuildContext(spec.prepared, backend), target

    monkeypatch.setattr(sys, "path", list(sys.path))
    registry.load_plugins()
    with torch.no_grad():
        yield build_context
    # A build has a process to itself, and may change such a setting.
    torch.backends.mha.set_fastpath_enabled(True)


@pytest.fixture
def chosen(tmp_path_factory):
    def chosen(model, calibrate=False, **options):
        scratch = tmp_path_factory.mktemp("scratch")
        return choose(model, Request(models=(), **options), calibrate, scratch)

    return chosen


@pytest.fixture
def start_cli():
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "photofinish", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # Tests that a shell runs in the background would pass on that Ctrl-C is ignored.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        started.append(subprocess.Popen(command, text=True, preexec_fn=heed, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def shared_data():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("the shared test data is not beside this checkout")
    return folder
