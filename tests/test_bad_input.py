"""Test that any input gives a result or a message. `test_sweeps.py` covers sweep files."""

import copy
import dataclasses
import json
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rows import row

from photofinish import InputError, registry
from photofinish.cli.commands import main
from photofinish.datasets.arrays import read_arrays
from photofinish.datasets.images import read_image
from photofinish.datasets.preprocessing import Input
from photofinish.datasets.records import TABLES
from photofinish.datasets.tables import read_table
from photofinish.loading.builder import build_model, language_model
from photofinish.loading.signatures import parse_input
from photofinish.request import Request
from photofinish.results.schema import MAX_FILE_MB, MB, read_results
from photofinish.results.writer import open_result_file
from photofinish.runs.plugin_names import names

FROZEN = {path.stem: path for path in sorted(Path(__file__).with_name("formats").glob("1/*.json"))}
DOCUMENTS = {name: json.loads(path.read_bytes()) for name, path in FROZEN.items()}
ODD_VALUES = (None, True, 0, -1, 1, 0.5, 1e-320, 1e308, 10**400, "", "x", "\ud800", [], [[]], {})
REMOVED = object()
sharing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def keeps_all(kept, stored):
    """Tell whether every stored value is kept. Later versions may add fields."""
    if isinstance(stored, dict):
        return all(key in kept and keeps_all(kept[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(kept) == len(stored) and all(map(keeps_all, kept, stored))
    return kept == stored


@pytest.mark.parametrize("scenario", ["inference", "generation", "training", "estimate", "copyout"])
@pytest.mark.quick
def test_a_frozen_file_of_each_scenario_opens_whole(scenario, capsys):
    results = read_results(FROZEN[scenario])
    assert {each.scenario for each in results.rows} == {scenario}
    assert keeps_all(dataclasses.asdict(results), DOCUMENTS[scenario])
    for kind in ("markdown", "csv", "html"):
        assert main(["report", str(FROZEN[scenario]), "--format", kind]) == 0
        assert results.rows[0].backend in capsys.readouterr().out


def paths_in(value, path=()):
    """Yield the path of each value in a JSON document, up to the third item of a list."""
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))[:3]
        for key in keys:
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def damaged(scenario, keys, value):
    holder = document = copy.deepcopy(DOCUMENTS[scenario])
    for key in keys[:-1]:
        holder = holder[key]
    if value is REMOVED:
        del holder[keys[-1]]
    else:
        holder[keys[-1]] = value
    return json.dumps(document)


def statuses(path, original):
    commands = [["report", path, "--format", kind] for kind in ("markdown", "csv", "html")]
    commands += [["pick", path], ["pick", path, "--json"], ["compare", original, path]]
    return {main(list(map(str, words))) for words in commands}


PATHS = [(name, keys) for name, document in DOCUMENTS.items() for keys in paths_in(document)]


@sharing_fixtures
@given(st.sampled_from(PATHS), st.sampled_from([*ODD_VALUES, REMOVED]))
def test_a_result_file_with_one_odd_value_gives_a_result_or_a_message(
    tmp_path, capsys, where, value
):
    (path := tmp_path / "odd.json").write_text(damaged(*where, value))
    found = statuses(path, FROZEN[where[0]])
    assert found <= {0, 1, 2}
    assert 2 not in found or "photofinish: " in capsys.readouterr().err


@sharing_fixtures
@given(st.binary(max_size=20), st.integers(0, 4000))
def test_a_result_file_that_is_cut_short_gives_a_message(tmp_path, tail, length):
    (path := tmp_path / "cut.json").write_bytes(FROZEN["inference"].read_bytes()[:length] + tail)
    with pytest.raises(InputError, match="not a photofinish result file"):
        read_results(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_file_saved_by_an_editor_is_the_same(tmp_path, encoding):
    text = json.dumps(DOCUMENTS["inference"], indent=2).replace("\n", "\r\n")
    (path := tmp_path / "saved.json").write_bytes(text.encode(encoding))
    assert read_results(path) == read_results(FROZEN["inference"])


CELLS = st.sampled_from(["text", "label", "image", "Fine", "1", "", '"', "\x00", "{}", "é", "[1]"])
LINES = st.builds(str.join, st.sampled_from(",;\t| "), st.lists(CELLS, max_size=3))
VALUES = st.sampled_from([*ODD_VALUES, "Fine", {"path": 1}, {"bytes": "x"}, {"path": "\x00"}])
OBJECTS = st.dictionaries(CELLS, VALUES, max_size=3).map(json.dumps)
CONTENTS = st.binary(max_size=40) | st.builds(
    lambda header, lines: "\n".join([header, *lines]).encode(),
    st.sampled_from(["text,label", "image\tlabel", '{"text": "a", "image": "a", "label": 1}', ""]),
    st.lists(LINES | OBJECTS, max_size=4),
)


@settings(sharing_fixtures, max_examples=400)
@given(CONTENTS, st.sampled_from(TABLES), st.sampled_from(["text", "image"]))
def test_a_table_gives_examples_or_a_message_that_names_it(tmp_path, content, suffix, task):
    (path := tmp_path / f"table{suffix}").write_bytes(content)
    try:
        source = read_table(path, "table", task, tmp_path)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert source.items or source.unreadable
        assert source.labels is None or len(source.labels) == len(source.items)


SPEC_PARTS = (
    *("timm:", "torchvision:", "net.py", "broken.py", "empty", "folder", "x" * 300, "a", "build"),
    *(".onnx", ".pt", ".pt2", ".py", ":", "/", ".", "..", "~", " ", "*", "\n", "é", "\udcff"),
)


@settings(sharing_fixtures, max_examples=300)
@given(st.lists(st.sampled_from(SPEC_PARTS), max_size=3).map("".join))
def test_a_model_spec_gives_a_model_or_a_message(tmp_path, monkeypatch, spec):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("import torch\ndef build(): return torch.nn.Linear(2, 2)\na = 1\n")
    Path("broken.py").write_text("def build(:\n")
    Path("folder").mkdir(exist_ok=True)
    for suffix in ("", ".onnx", ".pt", ".pt2", ".py"):
        Path(f"empty{suffix}").touch()
    request = Request(models=(spec,), input_shape=(2,))
    try:
        name, _ = registry.find_model(spec)
        assert language_model(name, request) is None
        model, _ = build_model(name, request)
    except InputError as error:
        assert str(error)
    else:
        assert model.module.weight.shape == (2, 2)


def many(count):
    return ",".join(map(str, range(1, count + 1)))


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("run resnet18 --input-shape=3,60000,60000", "67,108,864"),
        ("train resnet18 --image-size=16000", "67,108,864"),
        (f"generate gpt2 --prompt-tokens={many(9000)} --new-tokens={many(9000)}", "20,000 rows"),
        (f"run cnn --backends=all --batch-sizes={many(2000)} --dry-run", "20,000 rows"),
    ],
    ids=["shape", "side", "lengths", "variants"],
)
def test_a_command_past_a_limit_is_refused(server, shared_server, capsys, words, limit):
    names(server)
    assert main(words.split()) == 2
    assert limit in capsys.readouterr().err


def test_an_input_of_too_many_or_no_values_is_refused(tmp_path):
    for text in ("x=65536,65536", "x=3,0"):
        with pytest.raises(InputError, match="67,108,864"):
            parse_input(text)
    np.savez_compressed(path := tmp_path / "a.npz", x=np.zeros((1, 2**26 + 1), np.uint8))
    with pytest.raises(InputError, match="67,108,865 values"):
        read_arrays(path, "a", [Input("x")], tmp_path, None)


@pytest.mark.parametrize("size", [(10_001, 10_000), (60_000, 60_000), (1, 1001)])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_of_too_many_pixels_is_refused_by_its_header(tmp_path, size):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0))
    (path := tmp_path / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(InputError, match=r"vast\.png: .*100,000,000.*scale it down"):
        read_image(path)


def test_a_result_file_past_the_limit_is_neither_read_nor_written(tmp_path, monkeypatch):
    with (path := tmp_path / "vast.json").open("wb") as file:
        file.truncate(MAX_FILE_MB * MB + 1)
    with pytest.raises(InputError, match="may have 512"):
        read_results(path)
    monkeypatch.setattr("photofinish.results.writer.MAX_FILE_MB", 1)
    with open_result_file(path := tmp_path / "out.json") as file:
        file.add_row(row("base"))
        with pytest.raises(OSError, match="another --out"):
            file.add_row(row("long", reason="x" * MB))
    assert len(json.loads(path.read_bytes())["rows"]) == 1
