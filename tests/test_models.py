"""Test the built-in models, and the messages for one that cannot be built."""

import json

import language
import pytest
import torch
from torchvision.models import vit_b_32

from photofinish import InputError, ModelRequest, registry
from photofinish.results.ranking import why_unsound
from photofinish.results.schema import Limits

# The denoisers have nearly a billion weights each, so `test_diffusion.py` runs small ones instead.
PLAIN = [each.name for each in registry.models() if not (each.matches or each.language)]
BUILT_IN = [name for name in PLAIN if name not in ("sd15", "dit")]
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GENERATE = {"prompt_tokens": (4,), "new_tokens": (2,), "examples": 1}
TRAIN = {"scenario": "training", "seq_len": (4,)}


def build(name, **options):
    return registry.find_model(name)[1].build(ModelRequest(name=name, **options))


@pytest.mark.parametrize("model", BUILT_IN)
def test_a_constant_is_wrong_on_every_built_in_model(measure, model):
    """Only the outputs matter here, so these large models are timed for a single call."""
    options = {"random_weights": True, "examples": 2, "batch_sizes": (2,)}
    results = measure(model, "faulty-constant", warmup=0, iterations=1, **options)
    baseline, constant = results.rows
    assert (baseline.status, constant.status) == ("ok", "wrong")
    assert constant.quality.output_error >= 0.99
    assert baseline.params["random_weights"]
    assert baseline.quality.f1 is None


def test_an_unknown_name_gets_the_nearest_one(measure):
    with pytest.raises(InputError, match="Did you mean resnet18"):
        measure("resnet81")
    with pytest.raises(InputError, match="Did you mean onnx-fp32"):
        measure("digits", "onx-fp32")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("nowhere.py:build", {}, "no file nowhere.py"),
        ("weights/model.onnx", {}, "no file weights/model.onnx"),
        (":missing", {}, "name a function"),
        (":Temporary", {}, "--input-shape"),
        (":tokenize", {}, "TypeError"),
        ("vit", {"input_shape": (3, 64, 64), "random_weights": True}, "3,224,224"),
        ("bert", {"input_shape": (513,), "random_weights": True}, "3 to 512"),
    ],
)
def test_a_model_that_cannot_be_built_gets_a_message(measure, model, options, message):
    with pytest.raises(InputError, match=message):
        measure(model, **options)


def test_a_torchvision_vit_is_built_for_the_images_that_it_is_fed(tmp_path):
    """The default weights of ViT-H/14 are for 518 pixels, and its constructor's default is 224."""
    with torch.device("meta"):
        tuned = vit_b_32(image_size=96).state_dict()
        model = build("torchvision:vit_h_14", random_weights=True)
    assert (model.module.image_size, model.preprocess.shape) == (518, (3, 518, 518))
    sized = ("encoder.pos_embedding", "conv_proj.weight")
    torch.save({key: torch.zeros(tuned[key].shape) for key in sized}, tmp_path / "tuned.pt")
    with torch.device("meta"):
        model = build("torchvision:vit_b_32", weights=str(tmp_path / "tuned.pt"))
    assert (model.module.image_size, model.preprocess.shape) == (96, (3, 96, 96))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_checkpoint_is_built_in_the_type_of_its_weights(tmp_path, dtype):
    folder = language.checkpoint("llama", tmp_path, dtype)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
    assert {each.dtype for each in build(str(folder)).module.parameters()} == {dtype}


@pytest.mark.parametrize(
    ("dtype", "options", "note"),
    [
        (torch.bfloat16, GENERATE, "is stored in BF16, and its baseline runs in FP32"),
        (torch.float64, TRAIN, "is stored in FP64, and its baseline trains in FP32"),
        (torch.float32, TRAIN, None),
    ],
)
def test_a_language_model_that_is_cast_to_fp32_says_so_once(
    measure, tmp_path, capfd, dtype, options, note
):
    folder = language.checkpoint("llama", tmp_path, dtype)
    (row,) = measure(str(folder), "eager-fp32", **options).rows
    notes = [line for line in capfd.readouterr().err.splitlines() if "is stored in" in line]
    assert row.status == "ok", row.reason
    assert [note in line for line in notes] == ([True] if note else [])


@pytest.mark.hub
def test_resnet18_gives_the_reference_figures(measure, shared_data):
    """The folders hold 302 of the 1,000 classes, so their order does not give their labels."""
    data = str(shared_data / "photos")
    (row,) = measure("resnet", "eager-fp32", data=data, examples="all", batch_sizes=(8,)).rows
    assert (row.quality.examples, row.quality.accuracy) == (500, 0.898)
    assert row.quality.f1 == pytest.approx(0.8858, abs=5e-5)


@pytest.mark.hub
@pytest.mark.slow
def test_int8_resnet18_is_sound_on_photographs(measure, shared_data):
    """On a CPU without VNNI, saturated INT8 sums would cost a real model its accuracy."""
    data = str(shared_data / "photos")
    row = measure("resnet18", "onnx-int8", data=data, examples="all", batch_sizes=(8,)).rows[1]
    assert (row.quality.examples, row.ran["quantized_ops"]) == (450, 20)
    assert why_unsound(row, Limits()) is None


@pytest.mark.hub
def test_the_environment_picks_the_checkpoint_of_bert(monkeypatch):
    monkeypatch.setenv("PRETRAINED_MODEL_NAME", DISTILBERT)
    model = registry.find_model("bert")[1].build(ModelRequest(name="bert"))
    inputs = model.preprocess(["A wonderful film.", "Dull and far too long."])
    assert (model.checkpoint, model.random_weights) == (DISTILBERT, False)
    assert inputs["input_ids"].shape == (2, 128)
    assert model.module(**inputs).logits.argmax(1).tolist() == [1, 0]
    assert "pos" in model.classes[1]


@pytest.mark.hub
def test_a_hub_id_scores_a_table_of_reviews(measure, shared_data):
    data = str(shared_data / "reviews.tsv")
    (row,) = measure(DISTILBERT, "eager-fp32", data=data, examples=60).rows
    assert row.quality.examples == 60
    assert row.quality.f1 > 0.85
