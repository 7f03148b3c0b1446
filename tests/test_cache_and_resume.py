"""Test the artifact cache, and resuming a run from its result file."""

import json
import os
import signal
from dataclasses import replace

import pytest

from photofinish import InputError, registry
from photofinish.cli import commands
from photofinish.results.writer import open_result_file
from photofinish.scenarios.artifacts import source_files
from photofinish.storage import cache, paths

OWN_MODEL = """
import torch

import parts

class Net(torch.nn.Linear):
    def forward(self, x):
        from helper import finish

        return finish(super().forward(x) {operator} 1)

def build():
    return Net(8, parts.sizes.CLASSES)
"""


def write_model(folder, operator="+", finish="y"):
    (folder / "models.py").write_text(OWN_MODEL.format(operator=operator))
    (folder / "helper.py").write_text(f"def finish(y):\n    return {finish}\n")
    (folder / "parts").mkdir(exist_ok=True)
    (folder / "parts/__init__.py").write_text("from . import sizes\n")
    (folder / "parts/sizes.py").write_text("CLASSES = 3\n")
    return f"{folder / 'models.py'}:build"


@pytest.mark.parametrize("model", ["digits", ":tiny_bert"])
def test_a_second_run_builds_nothing(measure, model):
    first, second = (measure(model, "torchscript-fp32", "onnx-int8") for _ in range(2))
    assert [row.build_cached for row in second.rows] == [True] * 3
    assert [row.build_s for row in second.rows] == [row.build_s for row in first.rows]


@pytest.mark.parametrize("edit", [{"operator": "-"}, {"finish": "-y"}], ids=["forward", "helper"])
def test_edited_code_is_built_again(measure, tmp_path, edit):
    """The file name and weights stay the same, so a cache keyed on them would time old code."""
    before = measure(write_model(tmp_path), "onnx-fp32", input_shape=(8,)).rows[1]
    after = measure(write_model(tmp_path, **edit), "onnx-fp32", input_shape=(8,)).rows[1]
    assert after.params["weights"] == before.params["weights"]
    assert (after.status, after.build_cached) == ("ok", False)


@pytest.mark.quick
def test_the_cache_key_covers_the_helpers_of_a_built_in_backend():
    files = {path.as_posix() for path in source_files(registry.variants()["onnx-int8"][0].build)}
    assert any(path.endswith("backends/_onnx/qdq.py") for path in files)


def test_a_truncated_entry_is_made_again():
    def make(folder):
        (folder / "file").write_text("whole")

    first = cache.entry("truncated", "key", make)
    assert cache.entry("truncated", "key", make).reused
    (first.folder / "file").write_text("who")
    assert not cache.entry("truncated", "key", make).reused
    assert (first.folder / "file").read_text() == "whole"


def test_scratch_that_a_killed_run_left_is_removed_and_a_live_runs_is_not():
    with cache.scratch() as live:
        (leftover := live.with_name(f"leftover{cache.MARK}")).mkdir()
        with cache.scratch():
            assert (live.exists(), leftover.exists()) == (True, False)
    assert not live.exists()


@pytest.mark.quick
def test_only_what_photofinish_made_is_removed_from_a_folder_it_shares(tmp_path, monkeypatch):
    monkeypatch.setenv("PHOTOFINISH_CACHE", str(tmp_path))
    theirs = [
        *("scratch/my_experiment/notes.txt", "scratch/tmpab12cd34/in-use", "scratch/loose.txt"),
        *("artifacts/run42/model.pt", "artifacts/run-0123456789abcdef/model.pt"),
        *("locks/scratch", ".run.json.tmp", ".run.json.old.tmp"),
    ]
    for name in theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    if (pid := os.fork()) == 0:
        try:
            with cache.scratch():
                cache.entry("killed", "key", lambda _: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    left = list(tmp_path.glob(f"[as]*/*{cache.MARK}"))
    with cache.scratch(), open_result_file(tmp_path / "run.json"):
        pass
    assert [folder.exists() for folder in left] == [False, False]
    assert [(tmp_path / name).read_text() for name in theirs] == ["mine"] * len(theirs)
    assert os.listdir(tmp_path / "scratch/my_experiment") == ["notes.txt"]  # noqa: PTH208


def test_a_user_without_a_home_needs_only_to_name_a_cache(tmp_path, monkeypatch, capsys):
    for name in ("HOME", "XDG_CACHE_HOME", "PHOTOFINISH_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert commands.main(["doctor"]) == 2
    assert "set PHOTOFINISH_CACHE or HOME" in capsys.readouterr().err
    monkeypatch.setenv("PHOTOFINISH_CACHE", str(tmp_path))
    assert (paths.cache_folder(), paths.home_for_libraries().parent) == (tmp_path, tmp_path)


def test_resume_measures_only_what_is_missing(measure, tmp_path):
    out = tmp_path / "out.json"
    first = measure("digits", "torchscript-fp32", out=out)
    resumed = measure("digits", "torchscript-fp32", "onnx-fp32", out=out)
    # The baseline's advice is updated, since it may now point to the new row.
    kept, earlier = ([replace(row, diagnosis=None) for row in r.rows[:2]] for r in (resumed, first))
    assert kept == earlier
    assert (resumed.rows[2].status, resumed.rows[2].speedup.paired) == ("ok", True)


def test_resume_refuses_other_weights_data_or_hardware(measure, tmp_path):
    out = tmp_path / "out.json"
    measure("digits", "eager-fp32", out=out)
    before = out.read_bytes()
    with pytest.raises(InputError, match="weights"):
        measure("digits", "eager-fp32", out=out, random_weights=True)
    with pytest.raises(InputError, match="in data"):
        measure("digits", "eager-fp32", out=out, examples=17)
    assert out.read_bytes() == before
    document = json.loads(before)
    document["machines"]["m1"]["cpu"] = "Another CPU"
    out.write_text(json.dumps(document))
    with pytest.raises(InputError, match="Another CPU"):
        measure("digits", "eager-fp32", out=out)


@pytest.mark.quick
def test_two_runs_cannot_share_a_file(tmp_path):
    path = tmp_path / "out.json"
    with open_result_file(path), pytest.raises(InputError, match="another run"):
        open_result_file(path).__enter__()


def test_a_save_that_fails_leaves_the_file_whole(measure, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    out = tmp_path / "out.json"
    (row,) = measure(":linear", "eager-fp32", out=out).rows
    before = out.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with open_result_file(out, resume=True) as file, pytest.raises(OSError, match="No space"):
        file.add_row(replace(row, id="another"))
    assert out.read_bytes() == before
    assert list(tmp_path.iterdir()) == [out]
