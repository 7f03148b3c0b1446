"""Writes a row's artifact as a folder to deploy, and proves that folder in a fresh process."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from photofinish import cache
from photofinish.errors import InputError, RowFailure
from photofinish.processes.worker import ENVIRONMENT, Call, ForkServer
from photofinish.report.views import race_of
from photofinish.request import Origin
from photofinish.results import Row
from photofinish.runs.rebuilding import rebuild

FACTS_FILE = "export.json"
PACKING = "photofinish.inference.packing"
TIMEOUT_S = 3600
# With photofinish in `sys.modules` as None, any attempt to import it fails.
TRIAL = """
import os, pickle, sys, sysconfig
sys.modules["photofinish"], before = None, set(sys.modules)
import predict
items = pickle.load(open(sys.argv[1], "rb"))
outputs = predict.Predictor()(items)
pickle.dump((predict.inputs_of(items), outputs), open(sys.argv[2], "wb"))
searched = {each for each in sys.path if not each.endswith("-packages") and os.path.isabs(each)}
searched = {each for each in searched if not each.startswith(sysconfig.get_path("stdlib"))}
for name in set(sys.modules) - before - {"predict"}:
    file = vars(sys.modules[name] or sys).get("__file__") or ""
    if "." not in name and "-packages" not in file and file.startswith(tuple(searched)):
        sys.exit(f"it imports {file}, which is not an installed library")
"""


def check_destination(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / FACTS_FILE).is_file():
        raise InputError(f"{folder} exists and is not an export; name a new or empty folder")
    if not overwrite:
        raise InputError(f"{folder} holds an export; add --overwrite to replace it")
    try:
        written = json.loads((folder / FACTS_FILE).read_bytes())["files"]
    except (ValueError, KeyError, TypeError):
        written = []
    if others := {each.name for each in folder.iterdir()} - {*written, FACTS_FILE, "__pycache__"}:
        raise InputError(f"{folder / min(others)} is not part of the export; move it away first")


def summary(destination: Path, checked: dict[str, Any]) -> str:
    elsewhere = " It was built on other hardware or libraries than it was timed on."
    return (
        f"Exported to {destination}, and checked in a fresh process without photofinish: on "
        f"{checked['examples']} examples its output error is {checked['error_from_row']:g} from "
        f"the measured row and {checked['error_from_baseline']:g} from the unoptimized model."
    ) + elsewhere * (not checked["same_machine"])


def export(
    row: Row, origin: Origin, destination: Path, overwrite: bool, server: ForkServer
) -> dict[str, Any]:
    """Gives the figures of the check. A folder that fails it is not left behind."""
    if not race_of(row).exports:
        raise InputError(f"a {row.scenario} row cannot be exported; leave out --export")
    check_destination(destination, overwrite)
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    # On the destination's own file system, so that the files need only be renamed.
    near = destination if destination.exists() else destination.parent
    with (
        cache.scratch() as scratch,
        tempfile.TemporaryDirectory(prefix=".export-", dir=near) as beside,
    ):
        (job,), machine = rebuild([row], origin, server, scratch, for_export=True)
        (cell,), draft = job.build.args, Path(beside, "export")
        artifact = server.call(job.build, TIMEOUT_S).artifact
        server.call(Call(f"{PACKING}:pack", (cell, artifact, draft)), TIMEOUT_S)
        _try_out(draft, scratch)
        checked = server.call(Call(f"{PACKING}:verify", (cell, artifact)), TIMEOUT_S)
        measured_on = origin.results.machines[row.machine]
        checked["same_machine"] = replace(machine, cores=None) == replace(measured_on, cores=None)
        server.call(Call(f"{PACKING}:describe", (draft, row, measured_on, machine, checked)))
        # The folder itself stays, since it may be a mount point or someone's current folder.
        destination.mkdir(exist_ok=True)
        for old in [each for each in destination.iterdir() if each != Path(beside)]:
            shutil.move(old, beside)
        for new in list(draft.iterdir()):
            shutil.move(new, destination)
    return checked


def _try_out(draft: Path, scratch: Path) -> None:
    done = subprocess.run(
        [sys.executable, "-B", "-c", TRIAL, scratch / "items.pkl", scratch / "answers.pkl"],
        cwd=draft,
        env=os.environ | {key: value for key, value in ENVIRONMENT.items() if "TELEMETRY" in key},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise RowFailure(
            "failed",
            f"the export does not run by itself ({cause}), so none was written; import what the "
            "model needs at the top of its file, or choose another variant with --backends",
        )
