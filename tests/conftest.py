"""Fixtures that all tests share, and the choice of the quick set."""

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
from photofinish.measure.options import MeasureOptions
from photofinish.processes.worker import ENVIRONMENT
from photofinish.request import Destination, Request
from photofinish.results.schema import read_results
from photofinish.results.writer import open_result_file
from photofinish.runs import imports
from photofinish.runs.ceilings import DeviceCeilings
from photofinish.runs.estimates import estimate
from photofinish.runs.run import check, jobs_for, run
from photofinish.runs.server import start_server
from photofinish.scenarios.inference import workload

os.environ.update({k: v for k, v in ENVIRONMENT.items() if "TELEMETRY" in k})
# Tests run two at a time, and threads that spin while they wait would starve each other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# This process has loaded OpenMP already, too early for that setting, so it gets one thread.
torch.set_num_threads(1)
settings.register_profile("tests", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("tests")

ROOT = Path(__file__).parents[1]
KNOWN_CEILINGS = {}
# The quick set holds the tests marked `quick`, and those in these files that start no fork server.
QUICK_FILES = {
    "test_architecture.py",
    "test_compare.py",
    "test_data_forms.py",
    "test_data_spec.py",
    "test_diagnosis.py",
    "test_disturbances.py",
    "test_live_data.py",
    "test_memory.py",
    "test_metrics.py",
    "test_output_check.py",
    "test_own_data.py",
    "test_pick.py",
    "test_pruning.py",
    "test_released.py",
    "test_report.py",
    "test_states.py",
    "test_statistics.py",
}
SLOW_TESTS_IN_QUICK_FILES = {
    "test_a_new_scenario_needs_its_own_file_and_a_line_in_two_tables",
    "test_data_and_outputs_pass_through_memory_a_part_at_a_time",
}


def full_name(model):
    """Expand `:function` to that function in `plugins/own_models.py`."""
    return f"{ROOT / 'tests/plugins/own_models.py'}{model}" if model.startswith(":") else model


def take_fields(kind, options):
    """Remove the options that are fields of a dataclass, and return them."""
    names = options.keys() & {each.name for each in dataclasses.fields(kind)}
    return {name: options.pop(name) for name in names}


def pytest_itemcollected(item):
    is_slow = (
        "server" in item.fixturenames
        or any(map(item.get_closest_marker, ("gpu", "hub")))
        or item.originalname in SLOW_TESTS_IN_QUICK_FILES
    )
    if item.path.name in QUICK_FILES and not is_slow:
        item.add_marker("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Set up an empty cache and home, and install plug-ins by entry point, as a user would."""
    site = tmp_path_factory.mktemp("site")
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())
    for name, code in zip(("backend", "engine", "model", "metric"), examples, strict=True):
        (site / f"example_{name}.py").write_text(code)
    (info := site / "test_plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[photofinish.backends]\nfaulty = faulty_backends\nexample = example_backend\n"
        "engine = example_engine\n"
        "[photofinish.models]\nexample = example_model\n"
        "[photofinish.metrics]\nexample = example_metric\n"
    )
    paths = [site, ROOT / "tests/plugins", ROOT, os.environ.get("PYTHONPATH")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PHOTOFINISH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("PHOTOFINISH_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, paths))))
        patch.delenv("PRETRAINED_MODEL_NAME", raising=False)
        yield


@pytest.fixture(scope="session")
def server(environment):
    with start_server() as server:
        yield server


@pytest.fixture
def use_server(monkeypatch):
    """Return a function that makes the commands and the Python API use a running fork server."""

    def use_server(server):
        for module in ("api", "cli.commands", "cli.measuring"):
            monkeypatch.setattr(
                f"photofinish.{module}.start_server", lambda *_: contextlib.nullcontext(server)
            )

    return use_server


@pytest.fixture
def shared_server(server, use_server):
    """Run commands on the session's fork server, since a new one needs 10 s for its imports."""
    use_server(server)


@pytest.fixture(autouse=True)
def known_ceilings(monkeypatch):
    """Measure the device's bandwidth and arithmetic once a session, and not in every run."""
    initialize = DeviceCeilings.__init__

    def initialize_with_known_rates(self, *arguments):
        initialize(self, *arguments)
        assert self._best == {}
        self._best = KNOWN_CEILINGS

    monkeypatch.setattr(DeviceCeilings, "__init__", initialize_with_known_rates)
    return KNOWN_CEILINGS


@pytest.fixture
def measure(server, tmp_path):
    """Return a function that measures a model as a user's run does, but in two short rounds.

    Its keywords are the fields of `Request` and `MeasureOptions`. To save time, finals, estimates
    and the yardstick come only on request, and a row gets one thread, as two tests run at a time.
    """
    files = (tmp_path / f"results-{index}.json" for index in itertools.count())

    def measure(model, *backends, out=None, via=server, **options):
        options = {"batch_sizes": (4,), "devices": ("cpu",), "examples": 16} | options
        options = {"min_rounds": 2, "row_budget_ms": 0, "final_pairs": 0} | options
        options = {"preflight": False, "conditions": False, "threads": 1} | options
        measure_options = MeasureOptions(**take_fields(MeasureOptions, options))
        request = Request(models=(full_name(model),), backends=backends or None, **options)
        with open_result_file(out or next(files), resume=True) as file:
            list(run(request, measure_options, via, file))
        return read_results(file.path)

    return measure


@pytest.fixture
def estimated(server, tmp_path):
    """Return a function that estimates rows, given fields of `Request` and `Destination`."""

    def estimated(model, **options):
        destination = Destination(**take_fields(Destination, options))
        request = Request(models=(full_name(model),), **{"batch_sizes": (4,)} | options)
        with open_result_file(tmp_path / "estimate.json", overwrite=True) as file:
            list(estimate(request, destination, server, file))
        return read_results(file.path).rows

    return estimated


@pytest.fixture
def api(shared_server, monkeypatch):
    """Return the package, set to use the session's fork server and no more rounds than asked."""
    monkeypatch.setattr(
        "photofinish.cli.parser.MeasureOptions",
        functools.partial(MeasureOptions, row_budget_ms=0),
    )
    return photofinish


@pytest.fixture
def build_context(server, tmp_path, monkeypatch):
    """Return a function that gives a variant's `Build` and `Target`, in this process on the CPU."""

    def build_context(model, variant, batch_size=16, **options):
        options |= {"backends": ("calibrated",), "batch_sizes": (batch_size,), "devices": ("cpu",)}
        request = Request(models=(full_name(model),), **options)
        (name,), devices, machine = check(request, server)
        imports.for_preparing(name, request)
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (spec,) = jobs_for(name, request, devices, machine, server, folder)[0].build.args
        backend, target = workload.target_of(dataclasses.replace(spec, variant=variant))
        return workload.BuildContext(spec.prepared, backend, target.variant.shapes), target

    monkeypatch.setattr(sys, "path", list(sys.path))
    registry.load_plugins()
    with torch.no_grad():
        yield build_context
    # A build normally has a process to itself, so it may have changed this setting.
    torch.backends.mha.set_fastpath_enabled(True)


@pytest.fixture
def chosen(tmp_path_factory):
    """Return a function that reads data for a model and draws the examples that a run would."""

    def chosen(model, calibrate=False, **options):
        scratch = tmp_path_factory.mktemp("scratch")
        return choose(model, Request(models=(), **options), calibrate, scratch)

    return chosen


@pytest.fixture
def start_cli():
    """Return a function that starts a command in a new process, which ends with the test."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "photofinish", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # A shell ignores Ctrl-C in background jobs, and the command would inherit that.
        allow_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        started.append(subprocess.Popen(command, text=True, preexec_fn=allow_ctrl_c, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def shared_data():
    """Return the folder of real photographs, reviews and prose, or skip the test."""
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("the shared test data is not beside this checkout")
    return folder
