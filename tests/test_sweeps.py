"""Test sweep files, dry runs and large result files."""

import itertools
import json
import os
import re

import psutil
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from rows import final, results, row

from photofinish import InputError
from photofinish.cli import parser
from photofinish.cli.commands import main
from photofinish.cli.sweep_file import COMMANDS, read_sweep
from photofinish.report.sections import sections
from photofinish.report.views import one_model
from photofinish.results.schema import Machine, read_results
from photofinish.results.writer import ResultFile, open_result_file
from photofinish.runs import dry_run
from photofinish.storage import growing_file

SWEEP = """
device = "cpu"
iterations = 2
final-pairs = 0
threads = 1
out = "all.json"

[[run]]
models = ["own_models.py:linear"]
backends = ["torchscript-fp3*", "cudagraph-fp16"]
batch_sizes = [2]

[[train]]
model = "own_models.py:linear"
batch-sizes = 2
no-advice = true

[[copyout]]
params = 2
world-sizes = 2
dtypes = "bf16"
totals-gb = 0.0001
backends = "triton"
out = "apart.json"

[[estimate]]
models = "own_models.py:linear"
batch-sizes = [2]
"""


@pytest.fixture
def sweep(tmp_path, server, shared_server):
    dry_run.names(server)
    (tmp_path / "own_models.py").write_text((ROOT / "tests/plugins/own_models.py").read_text())
    (tmp_path / "sweep.toml").write_text(SWEEP)
    return tmp_path / "sweep.toml"


def listed(capsys, *words):
    assert main([*map(str, words), "--dry-run"]) == 0
    return [tuple(re.split("  +", line)) for line in capsys.readouterr().out.splitlines()[1:]]


def test_a_sweep_measures_the_rows_that_its_dry_run_lists(sweep, capsys):
    files = [sweep.with_name(name) for name in ("all.json", "apart.json")]
    lines = listed(capsys, "run", "--config", sweep)
    assert not any(file.exists() for file in files)
    assert main(["run", "--config", str(sweep)]) == 0
    *rows, estimate = read_results(files[0]).rows
    rows += read_results(files[1]).rows
    assert lines == [(r.scenario, r.model, r.name, r.device, r.group_label) for r in rows]
    assert (len(lines), estimate.scenario) == (6, "estimate")
    before = files[1].read_bytes()
    assert main(["run", "--config", str(sweep), "--only", "apart"]) == 2
    assert main(["run", "--config", str(sweep), "--only", "apart", "--resume"]) == 0
    assert json.loads(files[1].read_bytes()) == json.loads(before)


def test_the_command_line_replaces_the_files_options(sweep, capsys):
    lines = listed(capsys, "run", "--config", sweep, "--only", "own*", "--batch-sizes", "7,9")
    assert {line[-1] for line in lines} == {"batch 7", "batch 9"}


def test_only_keeps_the_models_that_match_or_all_of_a_matching_file(tmp_path):
    text = "[[run]]\rmodels = ['cnn', 'fcn']\rout = 'a.json'\r[[copyout]]\r"
    (tmp_path / "sweep.toml").write_bytes(text.encode("utf-8-sig"))

    def kept(only):
        return [each.models for each in read_sweep(tmp_path / "sweep.toml", {}, only)]

    assert (kept("CNN"), kept("a")) == ([["cnn"]], [["cnn", "fcn"]])
    assert kept("f*, synthetic") == [["fcn"], ["synthetic"]]


def test_a_dry_run_knows_defaults_lengths_ranks_and_misspelt_names(sweep, capsys):
    lines = listed(
        capsys, *["run", "GPT2", "--device", "cpu", "--batch-sizes", "1", "--new-tokens", "4,8"]
    )
    assert [line[:3] for line in lines] == [
        ("generation", "gpt2", name)
        for name in ("eager-fp32", "dynamic-int8", "llamacpp-q8", "onnx-int8") * 2
    ]
    lines = listed(
        capsys, *["train", "cnn", "--batch-sizes", "4", "--processes", "2", "--strategy", "fsdp"]
    )
    assert [line[2] for line in lines] == ["eager-fp32", "eager-fp32+fsdp2"]
    assert main(["run", "cnn", "--backends", "onx-fp32", "--dry-run"]) == 2
    assert "Did you mean onnx-fp32" in capsys.readouterr().err
    assert main(["copyout", "cnn", "--params", "3", "--dry-run"]) == 2


def test_the_committed_sweep_covers_every_published_file(sweep):
    entries = read_sweep(ROOT / "results/sweep.toml", {}, None)
    published = {path.name for path in (ROOT / "results").glob("*.json")}
    assert {each.out.name for each in entries} == {n for n in published if not n.startswith("run-")}
    # A search leaves out the rows that it does not need.
    for entry in (each for each in entries if each.command not in ("estimate", "capacity")):
        planned = {line[1:3] for line in dry_run.lines_of(parser.request_of(entry))}
        stored = {
            (row.model, row.backend.removesuffix("+nhwc")) for row in read_results(entry.out).rows
        }
        assert {(model, name.removesuffix("+nhwc")) for model, name in planned} <= stored


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing to measure"),
        ("[[run]\n", "is not TOML.*line 1"),
        ("[[run]]\nmodels = 'cnn'\nbatchsizes = 1", r"\[\[run\]\] 1: batchsizes is no option"),
        ("[[run]]\nmodels = 'cnn'\nforse = false", "forse is no option"),
        ("[[runs]]\nmodels = 'cnn'", "runs is no option"),
        ("[[run]]\nmodels = 'a'\n[[run]]\nmodels = 'b'\nrounds = 0", r"2: argument rounds"),
        ("[[run]]\nmodels = 'a'\nbatch-sizes = 1\nbatch_sizes = 2", "two spellings"),
        ("[[run]]\nmodels =\xa0'a'", r"line 2.*correct .models =\\xa0"),
        ('[[run]]\nmodels = "a"\ndata = "C:\\Users"', "a path with /"),
        ('[[run]]\nmodels = "a"\nout = "runs\\new.json"', "a path with /"),
        ("[[run]]\nrounds = 2", "1: name a model"),
        ("models = 'a'\n[[run]]\nmax-f1-drop = 0\n[[run]]\nmax-f1-drop = 1", "differ in max_f1"),
    ],
)
@pytest.mark.quick
def test_a_faulty_sweep_says_where_and_why(tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_sweep(tmp_path / "sweep.toml", {}, None)


SCALARS = st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
KEYS = st.sampled_from(sorted({"models", *itertools.chain(*map(parser.keywords, COMMANDS))}))


@given(
    st.sampled_from(COMMANDS),
    st.dictionaries(KEYS, SCALARS | st.lists(SCALARS | st.lists(SCALARS), max_size=3), max_size=2),
)
def test_any_sweep_gives_entries_or_a_message(tmp_path_factory, command, options):
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in options.items())
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_text("\n".join(["models = 'cnn'", f"[[{command}]]", *lines]))
    try:
        assert [each.command for each in read_sweep(path, {}, None)] == [command]
    except InputError as error:
        assert str(path) in str(error)


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=12))
def test_a_large_file_is_whole_and_current_after_every_save(tmp_path_factory, changes):
    path, expected = tmp_path_factory.mktemp("large") / "out.json", {}
    with pytest.MonkeyPatch.context() as patch, open_result_file(path) as file:
        patch.setattr(growing_file, "SMALL_BYTES", 0)
        patch.setattr(os, "fsync", lambda _: None)
        file.set_machine(Machine(cpu="A CPU"))
        for step, (name, with_final) in enumerate(changes):
            expected[str(name)] = row(str(name), reason="x" * (step * 37 % 50))
            finals = [final(str(name), "b", None)] if with_final else []
            file.add([expected[str(name)]], finals)
            assert read_results(path) == file.results
            assert file.results.rows == list(expected.values())
    assert list(path.parent.iterdir()) == [path]


def test_saving_a_row_of_a_large_file_writes_only_its_end(tmp_path):
    def written():
        return psutil.Process().io_counters().write_chars

    file = ResultFile(tmp_path / "out.json", results(*(row(str(n)) for n in range(2000))))
    file.add_row(row("a"))
    file.add_row(row("b"))
    before = written()
    file.add_row(row("c"))
    assert written() - before < 10_000 < file.path.stat().st_size / 100
    assert len(read_results(file.path).rows) == 2003


@pytest.mark.quick
def test_unlike_machines_stand_apart_and_a_pick_must_name_one(tmp_path):
    file = ResultFile(tmp_path / "out.json", results(row("base")))
    ids = [file.id_of(Machine(cpu=name)) for name in ("Another", "A CPU", "Another")]
    assert ids == ["m2", "m1", "m2"]
    file.add_row(row("other", 2.0, machine="m2", batch_size=8))
    found = sections(read_results(file.path))
    assert [each.name for each in found] == ["net (machine m1)", "net (machine m2)"]
    assert one_model(found, {"machine": "m2"}) is found[1]
    with pytest.raises(InputError, match="name one with --machine"):
        one_model(found, {})
    with pytest.raises(InputError, match="Another"):
        file.set_machine(Machine(cpu="A CPU"))
