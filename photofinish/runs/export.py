"""Writes a row's artifact as a folder to deploy, and proves that folder in a fresh process."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from photofinish.errors import InputError, RowFailure
from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.measure.jobs import Job, Outputs
from photofinish.processes.worker import ENVIRONMENT, ForkServer
from photofinish.report.text import figure, one_line
from photofinish.request import Origin
from photofinish.results import ranking
from photofinish.results.schema import Row
from photofinish.runs.rebuild import rebuild
from photofinish.scenarios.export_facts import FACTS_FILE
from photofinish.scenarios.scenario import Exporter
from photofinish.scenarios.table import SCENARIOS
from photofinish.storage import cache
from photofinish.system.own_code import installed_in, is_installed

TIMEOUT_S = 3600
# With photofinish in `sys.modules` as None, any attempt to import it fails.
TRIAL = """
import pickle, sys, time
from pathlib import Path
scratch = Path(sys.argv[1])
sys.path += sys.argv[2:]
answered = lambda: (scratch / "answered.txt").write_text(str(time.time()))
sys.modules["photofinish"], before = None, set(sys.modules)
import predict
@TRIAL@
names = {name for name in sys.modules if "." not in name} - before - {"predict"}
files = [vars(sys.modules[name] or sys).get("__file__") or "" for name in names]
searched = [file for file in files if any(Path(file).is_relative_to(p) for p in sys.path if p)]
(scratch / "imported.pkl").write_bytes(pickle.dumps(searched))
"""
UNCOMPARED = (
    "The result file is from the first release, which kept no outputs. This export has that run's "
    "weights, data and scores, but its code and outputs could not be compared with that run's."
)
# How far a row's scores may move when it is built again, and its output error as a factor.
SCORE_TOLERANCE, ERROR_FACTOR = 0.005, 1.5


def check_destination(folder: Path, overwrite: bool, draft: Path | None = None) -> None:
    """Refuses a folder that holds anything but an earlier export, or this one's `draft`."""
    top = [each for each in folder.iterdir() if each != draft] if folder.is_dir() else [folder]
    if not (folder.exists() and top):
        return
    try:
        written = {*json.loads((folder / FACTS_FILE).read_bytes())["files"], FACTS_FILE}
    except (OSError, ValueError, KeyError, TypeError):
        message = f"{folder} exists and is not an export; name a new or empty folder"
        raise InputError(message) from None
    if not overwrite:
        raise InputError(f"{folder} holds an export; add --overwrite to replace it")
    kept = [each for each in top if each.name != "__pycache__"]
    for path in sorted([*kept, *(inner for each in kept for inner in each.rglob("*"))]):
        if str(path.relative_to(folder)) not in written:
            raise InputError(f"{path} is not part of the export; move it away first")


def summary(row: Row, destination: Path, checked: dict[str, Any]) -> str:
    text = (
        f"Exported to {destination}, and checked in a fresh process without photofinish: "
        f"{_exporter_of(row).finding(checked)}"
    )
    started = f"From its start, that process took {figure(checked['first_answer_s'])} s to answer."
    lines = [f"{text}.", started]
    if not checked["same_machine"]:
        lines.append("It was built on other hardware or libraries than it was timed on.")
    if checked["not_checked"]:
        lines.append(f"Its quality was not checked: {checked['not_checked']}.")
    return "\n".join(lines + [f"Warning: {one_line(each)}" for each in checked["warnings"]])


def export(
    row: Row, origin: Origin, destination: Path, overwrite: bool, server: ForkServer
) -> dict[str, Any]:
    """Writes and checks an export, and gives the check's figures.

    A folder that fails the check is not left behind.
    """
    asked, row = row, _source_of(row, origin)
    exporter = _exporter_of(row)
    check_destination(destination, overwrite)
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    # On the destination's own file system, so that the files need only be renamed.
    near = destination if destination.exists() else destination.parent
    with (
        cache.scratch() as scratch,
        tempfile.TemporaryDirectory(prefix=".export-", dir=near) as beside,
    ):
        baseline = next(each for each in origin.results.rows if each.id == row.baseline_id)
        (job, baseline_job), machine = rebuild([row, baseline], origin, server, scratch, True)
        (spec,), draft = job.build.args, Path(beside, "export")
        trial = TRIAL.replace("@TRIAL@", exporter.trial(row))
        built = server.call(job.build, TIMEOUT_S)
        if built.fault:
            raise RowFailure("failed", f"{row.name} is wrong, so none was written: {built.fault}")
        warnings = list(dict.fromkeys([*row.warnings, *job.row.warnings, *built.warnings]))
        measured = row
        if job.sketch and not row.outputs:
            measured = _scored_again(row, job, baseline_job, server, scratch)
            warnings.append(UNCOMPARED)
        written = server.call(exporter.pack(spec, built.artifact, draft, warnings), TIMEOUT_S)
        first_answer_s = _try_out(trial, draft, scratch, written.import_path)
        measured_on = origin.results.machines[row.machine]
        same_machine = replace(machine, cores=None) == replace(measured_on, cores=None)
        checked = server.call(exporter.verify(spec, measured, same_machine), TIMEOUT_S) | {
            "same_machine": same_machine,
            "first_answer_s": round(first_answer_s, 2),
            "warnings": written.warnings,
            "not_checked": ranking.why_unchecked(row, origin.results.limits),
        }
        server.call(exporter.describe(draft, row, measured_on, machine, checked))
        if second_stage := SCENARIOS[asked.scenario].second_stage:
            second_stage.add_to_export(asked, draft)
        # Files may have arrived during the build.
        check_destination(destination, overwrite, Path(beside))
        # The folder itself stays, since it may be a mount point or someone's current folder.
        destination.mkdir(exist_ok=True)
        for old in [each for each in destination.iterdir() if each != Path(beside)]:
            shutil.move(old, beside)
        for new in list(draft.iterdir()):
            shutil.move(new, destination)
    return checked


def _source_of(row: Row, origin: Origin) -> Row:
    """Returns the row that this one is based on, or else the row itself."""
    if not row.based_on:
        return row
    if source := next((each for each in origin.results.rows if each.id == row.based_on), None):
        return source
    raise InputError(f"{origin.path.name} lacks the row that {row.name} is based on; run it again")


def _exporter_of(row: Row) -> Exporter:
    scenario = SCENARIOS.get(row.scenario)
    if not (exporter := scenario and scenario.planner().exporter):
        raise InputError(f"a {row.scenario} row cannot be exported; leave out --export")
    return exporter


def _scored_again(row: Row, job: Job, baseline: Job, server: ForkServer, folder: Path) -> Row:
    """Gives a row that kept no outputs those of its rebuild, if that scores as the row did."""

    def outputs_of(each: Job) -> Outputs:
        with rounds.load(server, each, server.call(each.build, TIMEOUT_S), TIMEOUT_S) as worker:
            return runner_in(worker).score(TIMEOUT_S, folder / each.row.id).outputs

    reference = outputs_of(baseline)
    outputs = reference if row.is_baseline else outputs_of(job)
    now, fault = job.judge(outputs, reference, outputs if row.params.get("pruning") else reference)
    for name in ("f1", "agreement", "output_error"):
        old, new = getattr(row.quality, name, None), getattr(now, name)
        if old is None or new is None or now.unchecked:
            continue
        if name == "output_error":
            changed = new > max(old * ERROR_FACTOR, SCORE_TOLERANCE)
        else:
            changed = abs(new - old) > SCORE_TOLERANCE
        if changed:
            fault = f"its {name.replace('_', ' ')} is now {new:.3g}, and was {old:.3g}"
    if fault:
        raise InputError(
            f"{row.name} no longer gives what was measured ({fault}), so no export was written; "
            "restore the files and libraries of that run, or run it again"
        )
    return replace(row, outputs=job.sketch(outputs) if job.sketch else [])


def _try_out(trial: str, draft: Path, scratch: Path, import_path: Sequence[str]) -> float:
    """Runs the export where it finds the installed libraries, and none of the user's modules.

    Gives the seconds from the start of that process to its first answer, with nothing compiled yet.
    """
    libraries = [each for each in import_path if installed_in(Path(each))]
    quiet = {key: value for key, value in ENVIRONMENT.items() if "TELEMETRY" in key}
    caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), str(scratch / "cold"))
    start = time.time()
    try:
        done = subprocess.run(
            [sys.executable, "-B", "-c", trial, scratch, *libraries],
            cwd=draft,
            env=os.environ | quiet | caches | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise _not_by_itself(f"it gave no answer in {TIMEOUT_S} s") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise _not_by_itself(cause or f"exit status {done.returncode}")
    for file in pickle.loads((scratch / "imported.pkl").read_bytes()):
        if not is_installed(file):
            raise _not_by_itself(f"it imports {file}, which is not an installed library")
    return float((scratch / "answered.txt").read_text()) - start


def _not_by_itself(cause: str) -> RowFailure:
    return RowFailure(
        "failed",
        f"the export does not run by itself ({cause}), so none was written; import what the "
        "model needs at the top of its file, or choose another variant with --backends",
    )
