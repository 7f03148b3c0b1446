"""Test a user's own model files, saved programs and weights."""

import io
import json
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn
from transformers import AutoModel, AutoTokenizer

from photofinish import InputError
from photofinish.loading.builder import build_model
from photofinish.request import Request
from photofinish.results.ranking import why_unsound
from photofinish.results.schema import Limits

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(251, 333, 3), dtype=np.uint8))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Linear(16, 3)

    def forward(self, image):
        pooled = self.features(image).amax((2, 3))
        return self.head(pooled) + torch.arange(3, device=image.device), pooled


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(50, 8), nn.Linear(8, 4)

    def forward(self, ids, scale, twice=False):
        pooled = self.linear(self.embedding(ids).mean(1)) * scale
        return {"pooled": pooled * 2 if twice else pooled}


class Touch:
    """An object that creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def built(name, **options):
    return build_model(str(name), Request(models=(), **options))[0]


def statuses(results):
    return {(row.backend, row.batch_size): row.reason or row.status for row in results.rows}


def linear_onnx(path, batch="N", **saving):
    """Write a linear model at an old opset, with its weights also listed as inputs."""
    weight = numpy_helper.from_array(np.eye(64, 4, dtype=np.float32), "w")
    inputs = [("my input", [batch, 64]), ("w", [64, 4])]
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["my input", "w"], ["y"])],
        "net",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [batch, 4])],
        [weight],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
    onnx.save(model, path, **saving)
    return str(path)


def test_a_file_called_models_imports_its_neighbours_and_takes_weights(measure, tmp_path):
    (tmp_path / "layers.py").write_text("from torch.nn import Linear as Head\n")
    (tmp_path / "models.py").write_text("from layers import Head\ndef build(): return Head(4, 4)\n")
    weights = {"module.weight": torch.eye(4), "module.bias": torch.zeros(4)}
    torch.save({"epoch": 3, "state_dict": weights}, tmp_path / "best.ckpt")
    x = np.random.default_rng(0).normal(size=(40, 4))
    np.savez_compressed(tmp_path / "val.npz", X=x, y=x.argmax(1))
    options = {"weights": str(tmp_path / "best.ckpt"), "data": str(tmp_path / "val.npz")}
    results = measure(f"{tmp_path}/models.py:build", "onnx-fp32", examples="all", **options)
    assert [(row.quality.examples, row.quality.f1) for row in results.rows] == [(40, 1.0)] * 2


def test_a_file_in_a_package_keeps_its_relative_imports(measure, tmp_path):
    (package := tmp_path / "models").mkdir()
    (package / "__init__.py").touch()
    (package / "parts.py").write_text("from torch.nn import Linear\n")
    (package / "net.py").write_text("from .parts import Linear\ndef build(): return Linear(4, 2)\n")
    (row,) = measure(f"{package}/net.py:build", "eager-fp32", input_shape=(4,)).rows
    assert row.status == "ok"


def test_integer_inputs_and_outputs_of_the_whole_batch(measure):
    inputs = ("lengths=:float32", "ids=6:int64:50")
    results = measure(":Recurrent", "onnx-fp32", "torchscript-fp32", inputs=inputs, examples=7)
    assert set(statuses(results).values()) == {"ok"}
    assert results.rows[0].params["input_shapes"] == {"lengths": [], "ids": [6]}


def test_a_model_that_does_not_classify_is_judged_by_cosine_and_error(measure):
    baseline, int8, constant = measure(":segmenter", "onnx-int8", "faulty-constant").rows
    assert (baseline.quality.cosine, baseline.quality.agreement) == (1, None)
    assert 0.999 < int8.quality.cosine < 1
    assert why_unsound(int8, Limits()) is None
    assert "cosine similarity" in why_unsound(int8, Limits(min_cosine=1))
    assert "output error" in why_unsound(int8, Limits(max_output_error=1e-4))
    assert constant.status == "wrong"


def test_a_batch_size_that_is_written_into_the_code_is_found(measure):
    assert statuses(measure(":only_five", "onnx-fp32", batch_sizes=(2,))) == {
        ("eager-fp32", 2): "the model takes batches of 5 only",
        ("onnx-fp32", 2): "the model takes batches of 5 only",
        ("eager-fp32", 5): "ok",
        ("onnx-fp32", 5): "ok",
    }


@pytest.fixture(params=["pt2", "script", "frozen trace"])
def saved_program(request, tmp_path):
    form = request.param
    module, example = Convolutional().eval(), (torch.randn(2, 3, 8, 8),)
    path = tmp_path / ("net.pt2" if form == "pt2" else "net.pt")
    if form == "pt2":
        free = [{0: torch.export.Dim("batch")}]
        torch.export.save(torch.export.export(module, example, dynamic_shapes=free), path)
    else:
        traced = torch.jit.freeze(torch.jit.trace(module, example))
        (torch.jit.script(module) if form == "script" else traced).save(path)
    return module, example, path


@pytest.mark.gpu
def test_a_program_that_was_saved_on_the_cpu_runs_on_a_gpu(measure, saved_program):
    options = {"input_shape": (3, 8, 8), "devices": ("cuda",)}
    results = measure(str(saved_program[-1]), "torchscript-fp32", **options)
    assert set(statuses(results).values()) == {"ok"}


def test_a_saved_program_runs_on_every_kind_of_backend(measure, tmp_path, saved_program):
    module, example, path = saved_program
    model = built(path, input_shape=(3, 8, 8))
    assert torch.allclose(model.module(image=example[0])[0], module(*example)[0], atol=1e-5)
    options = {"input_shape": (3, 8, 8), "batch_sizes": (1,), "out": tmp_path / "out.json"}
    results = measure(str(path), "torchscript-fp32", "onnx-int8", **options)
    assert set(statuses(results).values()) == {"ok"}
    assert results.rows[2].ran["quantization"] == "static"
    assert "eager-fp32, the" in results.rows[0].params["baseline"]
    assert measure(str(path), "torchscript-fp32", "onnx-int8", **options).rows == results.rows


def test_a_program_with_a_fixed_batch_and_several_inputs_is_measured_at_that_batch(
    measure, tmp_path
):
    example = {"ids": torch.randint(50, (3, 5)), "scale": torch.rand(3, 1), "twice": True}
    torch.export.save(torch.export.export(TwoInputs(), (), example), path := tmp_path / "net.pt2")
    results = measure(str(path), "onnx-fp32", "eager-bf16", batch_sizes=None)
    assert statuses(results) == {
        (name, 3): "ok" for name in ("eager-fp32", "eager-bf16", "onnx-fp32")
    }


@pytest.mark.parametrize("batch", ["N", 3])
def test_an_onnx_file_has_onnx_runtime_as_its_baseline(measure, tmp_path, batch):
    path = linear_onnx(tmp_path / "net.onnx", batch, save_as_external_data=True, size_threshold=0)
    x = np.random.default_rng(0).normal(size=(20, 64))
    np.savez(data := tmp_path / "val.npz", x, labels=x[:, :4].argmax(1))
    results = measure(path, "onnx-int8", "eager-fp32", data=str(data), batch_sizes=(3,))
    baseline, int8, eager = results.rows
    assert (baseline.backend, baseline.is_baseline, baseline.quality.f1) == ("onnx-fp32", True, 1)
    assert (int8.status, int8.ran["quantized_ops"]) == ("ok", 1)
    assert (eager.status, "ONNX file" in eager.reason) == ("unavailable", True)


def test_a_convolutional_onnx_file_of_an_old_opset_is_folded_and_quantized(measure, tmp_path):
    settings = {"opset_version": 11, "do_constant_folding": False, "dynamo": False}
    settings |= {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    module = nn.Sequential(Convolutional().features, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    torch.onnx.export(module, (torch.randn(1, 3, 8, 8),), path := tmp_path / "a.onnx", **settings)
    results = measure(str(path), "onnx-int8", input_shape=(3, 12, 12))
    assert statuses(results) == {("onnx-fp32", 4): "ok", ("onnx-int8", 4): "ok"}
    assert results.rows[1].ran["quantization"] == "static"


def test_the_missing_weights_of_an_onnx_file_are_named(tmp_path):
    """ONNX Runtime's own error for a graph without its data file does not explain the cause."""
    saving = {"save_as_external_data": True, "location": "net.onnx.data", "size_threshold": 0}
    path = linear_onnx(tmp_path / "net.onnx", **saving)
    (tmp_path / "net.onnx.data").write_bytes(b"short")
    with pytest.raises(InputError, match=r"net\.onnx\.data, which is cut short"):
        built(path)
    (tmp_path / "net.onnx.data").unlink()
    with pytest.raises(InputError, match=r"net\.onnx\.data, which is missing"):
        built(path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.quick
def test_a_pickle_or_a_state_dict_are_not_a_model_and_nothing_is_run(tmp_path, zipped):
    """Unpickling can run any code, and a state dict does not say which module it belongs to."""
    module, path, marker = nn.Linear(4, 2), tmp_path / "model.pt", tmp_path / "ran"
    torch.save(module.state_dict(), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"file\.py:function --weights"):
        built(path)
    module.extra = Touch(marker)
    torch.save(module, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"file\.py:function.*--allow-pickle"):
        built(path)
    with pytest.raises(InputError, match="--allow-pickle"):
        built("digits", random_weights=True, weights=str(path))
    assert not marker.exists()
    assert torch.equal(
        built(path, allow_pickle=True, input_shape=(4,)).module.weight, module.weight
    )


def test_a_pickle_inside_an_exported_program_is_not_run(tmp_path):
    """PyTorch itself falls back to unpickling the example inputs, which can run any code."""
    program = torch.export.export(nn.Linear(4, 2), (torch.ones(2, 4),))
    torch.export.save(program, plain := tmp_path / "plain.pt2")
    torch.save(Touch(marker := tmp_path / "ran"), payload := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(tmp_path / "a.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, payload.getvalue() if "sample_inputs" in name else old.read(name))
    with pytest.raises(InputError, match="--allow-pickle"):
        built(tmp_path / "a.pt2")
    assert not marker.exists()


def test_a_checkpoints_own_code_needs_a_flag(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="--trust-remote-code"):
        built(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.pt2", "a.onnx", "a.safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1"])
def test_a_file_that_is_no_model_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        built(tmp_path / name)


@pytest.mark.parametrize("family", ["timm:resnet10t", "torchvision:squeezenet1_1"])
def test_fine_tuned_weights_set_the_head_and_need_no_download(tmp_path, family):
    make = timm.create_model if family.startswith("timm") else torchvision.models.get_model
    theirs = make(family.partition(":")[2], num_classes=3).eval()
    safetensors.torch.save_model(theirs, path := str(tmp_path / "tuned.safetensors"))
    model = built(family, weights=path)
    inputs = model.preprocess([PHOTO])
    assert torch.equal(model.module(**inputs), theirs(*inputs.values()))
    assert (model.random_weights, model.classes) == (False, ())
    with pytest.raises(InputError, match=r"lacks \d+, such as"):
        built("cnn", weights=path)


@pytest.mark.parametrize("photo", [PHOTO, PHOTO.rotate(90, expand=True), PHOTO.resize((50, 50))])
def test_images_are_preprocessed_exactly_as_by_the_models_own_library(photo):
    ours = built("torchvision:squeezenet1_1", random_weights=True).preprocess([photo])["x"]
    assert torch.equal(
        ours[0], torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()(photo)
    )
    model = built("timm:resnet10t", random_weights=True)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model.module))
    assert torch.equal(model.preprocess([photo])["x"][0], theirs(photo))


@pytest.mark.parametrize("name", ["net.pt2", "net.pt"])
def test_a_graph_that_was_saved_in_training_mode_is_refused(tmp_path, name):
    module, example = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), (torch.ones(2, 4),)
    torch.export.save(torch.export.export(module, example), tmp_path / "net.pt2")
    torch.jit.trace(module, example, check_trace=False).save(tmp_path / "net.pt")
    with pytest.raises(InputError, match=r"call \.eval"):
        built(tmp_path / name, input_shape=(4,))


def test_a_checkpoint_takes_the_weights_that_transformers_saved(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.ViTConfig(intermediate_size=8, **sizes)
    for name in ("first", "tuned"):
        (module := transformers.ViTForImageClassification(config).eval()).save_pretrained(
            tmp_path / name
        )
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "first")
    model = built(tmp_path / "first", weights=str(tmp_path / "tuned/model.safetensors"))
    inputs = model.preprocess([PHOTO])
    assert torch.equal(model.module(**inputs).logits, module(**inputs).logits)
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    with pytest.raises(InputError, match="lacks"):
        built(tmp_path / "first", weights=str(tmp_path / "other.pt"))


@pytest.mark.hub
def test_sentence_embeddings_are_pooled_and_normalized_as_their_card_says():
    texts = ["A cat sits.", "The stock market fell sharply on Monday."]
    encoder, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    alone = [encoder(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
    model = built(MINILM)
    ours = model.module(**model.preprocess(texts))
    assert torch.allclose(ours, nn.functional.normalize(torch.stack(alone)), atol=1e-5)
    assert (model.classifies, model.random_weights) == (False, False)
