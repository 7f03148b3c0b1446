"""Test that an exported folder runs by itself and gives the measured outputs."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForSequenceClassification, BertConfig, BertTokenizer

from photofinish import InputError
from photofinish.errors import RowFailure
from photofinish.request import Origin
from photofinish.runs.export import check_destination, export

WITHOUT_TORCH = (
    "import runpy, sys; sys.modules.update(photofinish=None, torch=None, transformers=None); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.fixture
def exported(measure, server, tmp_path):
    def exported(model, backend, change=None, **options):
        results = measure(model, backend, out=tmp_path / "run.json", **options)
        assert results.rows[-1].status == "ok", results.rows[-1].reason
        if change:
            change()
        origin = Origin(results=results, path=tmp_path / "run.json")
        return export(results.rows[-1], origin, tmp_path / "deploy", False, server)

    return exported


def predicted(folder, *items):
    command = [sys.executable, "-c", WITHOUT_TORCH, folder / "predict.py", *items]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line.split("\t")[1] for line in done.stdout.splitlines()]


@pytest.mark.quick
def test_an_onnx_export_classifies_images_without_photofinish_or_torch(exported, tmp_path):
    names = {"<script>": "red", "=1+1": "green", "a|b": "blue"}
    for label, colour in names.items():
        (folder := tmp_path / "photos" / label).mkdir(parents=True)
        Image.new("RGB", (9, 7), colour).convert("CMYK").save(folder / "a.jpg")
    exported(":Brightest", "onnx-fp32", data=str(tmp_path / "photos"), batch_sizes=(2,))
    files = [tmp_path / "photos" / label / "a.jpg" for label in names]
    assert predicted(tmp_path / "deploy", *files) == list(names)
    facts = json.loads((tmp_path / "deploy/export.json").read_text())
    assert (facts["row"]["backend"], facts["check"]["examples"]) == ("onnx-fp32", 3)


def test_an_onnx_export_of_a_local_checkpoint_carries_its_tokenizer(exported, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "plot", "acting", "sadly"]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=9, intermediate_size=16, initializer_range=1.0, **sizes)
    config.id2label = dict(enumerate("abcde"))
    torch.manual_seed(0)
    module = AutoModelForSequenceClassification.from_config(config).eval()
    for part in (tokenizer, module):
        part.save_pretrained(tmp_path / "tuned")
    exported(str(tmp_path / "tuned"), "onnx-fp32", input_shape=(12,))
    texts = ["The plot", "sadly sadly acting", "x", "acting the"]
    best = [module(**tokenizer(text, return_tensors="pt")).logits.argmax() for text in texts]
    assert predicted(tmp_path / "deploy", *texts) == ["abcde"[index] for index in best]


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        (":returns_dataclass", "eager-fp32"),
        (":tiny_bert", "dynamic-int8"),
        (":residual", "torchscript-fp32"),
        (":segmenter", "openvino-int8"),
        *(
            pytest.param(":tiny_bert", name, marks=pytest.mark.gpu)
            for name in ("torchscript-fp16", "cudagraph-fp16", "compile-fp16", "compile-fp8")
        ),
        pytest.param(":residual", "eager-fp16", marks=pytest.mark.gpu),
    ],
)
def test_each_kind_of_artifact_runs_by_itself(exported, request, model, backend):
    if backend.startswith("openvino") and not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    device = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    checked = exported(model, backend, devices=(device,), examples=10)
    assert checked["examples"] == 10
    assert checked["error_from_row"] < 1e-2
    assert (checked["error_from_baseline"] > 1e-4) == ("fp32" not in backend)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_export_needs_no_compiler_and_no_pickle(exported, tmp_path, device):
    variant = "compile-fp32" if device == "cpu" else "compile-fp16"
    checked = exported(":linear" if device == "cpu" else "digits", variant, devices=(device,))
    assert (checked["warnings"], checked["error_from_row"] < 0.01) == ([], True)
    assert 0 < checked["first_answer_s"] < 600
    files = {each.name for each in (tmp_path / "deploy").iterdir()}
    assert ("model.pt2" in files, "module.pt" in files) == (True, False)
    script = (
        "import predict, sys; predictor = predict.Predictor(threads=2); "
        "assert not {'torch._inductor', 'photofinish'} & sys.modules.keys(); "
        "predictor.run({name: predict.np.ones((1, 3), 'f') for name in predict.INPUTS})"
    )
    bare = os.environ | {"PATH": "", "CXX": "none", "CC": "none"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, cwd=tmp_path / "deploy", env=bare, capture_output=True, text=True
    )
    assert "not torch.float32 of shape [4, 3]" in done.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_that_cannot_be_packaged_stays_a_pickle_and_says_so(exported, tmp_path, device):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def forward(self, x):\n"
        "        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():\n"
        "            raise ValueError('not for export')\n"
        "        return super().forward(x).relu()\n"
        "def build(): return Net(8, 8, 1)\n"
    )
    variant = "compile-fp32" if device == "cpu" else "compile-fp16"
    options = {"input_shape": (8, 2, 2), "devices": (device,)}
    (warning,) = exported(f"{tmp_path}/net.py:build", variant, **options)["warnings"]
    assert "not for export" in warning and "a pickle that needs a compiler" in warning
    assert "a pickle that needs a compiler" in (tmp_path / "deploy/README.md").read_text()
    assert not (tmp_path / "deploy/model.pt2").exists()


def test_a_pruned_row_exports_the_pruned_weights(exported, tmp_path):
    assert exported(":linear", "eager-fp32", prune=0.5)["error_from_baseline"] > 0.1
    module = torch.load(tmp_path / "deploy/module.pt", weights_only=False)
    assert np.mean(module.model.weight.numpy() == 0) == 0.5


def test_a_model_that_changed_since_its_run_is_not_exported(exported, tmp_path):
    source = "import torch\ndef build(): return torch.nn.Linear(4, 2)\n"
    (file := tmp_path / "net.py").write_text(source)
    with pytest.raises(InputError, match="differs in weights"):
        change = lambda: file.write_text(source.replace("2", "3"))  # noqa: E731
        exported(f"{file}:build", "eager-fp32", change, input_shape=(4,))
    assert not (tmp_path / "deploy").exists()


def test_an_export_that_fails_its_check_is_not_left_behind(exported, tmp_path):
    with pytest.raises(RowFailure, match="must not be random"):
        exported(":random_preprocessing", "onnx-fp32")
    assert [each.name for each in tmp_path.iterdir()] == ["run.json"]


def test_an_export_that_depends_on_the_users_own_files_fails_its_check(
    exported, tmp_path, monkeypatch
):
    (tmp_path / "helper.py").write_text("def act(x): return x.relu()\n")
    (tmp_path / "net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        "    def forward(self, x):\n        from helper import act\n        return act(x)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RowFailure, match=r"imports .*helper\.py"):
        exported(f"{tmp_path}/net.py:Net", "eager-fp32", input_shape=(4,))


def test_a_result_file_cannot_allow_a_pickle(measure, server, tmp_path):
    torch.save(torch.nn.Linear(4, 2), path := tmp_path / "net.pt")
    options = {"allow_pickle": True, "input_shape": (4,), "out": tmp_path / "run.json"}
    results = measure(str(path), "eager-fp32", **options)
    origin = Origin(results=results, path=tmp_path / "run.json")
    with pytest.raises(InputError, match="--allow-pickle"):
        export(results.rows[0], origin, tmp_path / "deploy", False, server)
    allowed = dataclasses.replace(origin, allow_pickle=True)
    assert export(results.rows[0], allowed, tmp_path / "deploy", False, server)["examples"] == 16


def test_only_an_earlier_export_is_ever_replaced(tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(InputError, match="not an export"):
        check_destination(tmp_path, overwrite=True)
    (tmp_path / "export.json").write_text('{"files": []}')
    with pytest.raises(InputError, match="--overwrite"):
        check_destination(tmp_path, overwrite=False)
    with pytest.raises(InputError, match=r"mine\.txt is not part"):
        check_destination(tmp_path, overwrite=True)
    (tmp_path / "export.json").write_text('{"files": ["mine.txt", "weights"]}')
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/notes.txt").touch()
    with pytest.raises(InputError, match=r"notes\.txt is not part"):
        check_destination(tmp_path, overwrite=True)
    (tmp_path / "export.json").write_text('{"of": "another tool"}')
    with pytest.raises(InputError, match="not an export"):
        check_destination(tmp_path, overwrite=True)
