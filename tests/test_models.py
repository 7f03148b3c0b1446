import pytest

from photofinish import InputError, ModelRequest, registry
from photofinish.ranking import why_unsound
from photofinish.results import Limits

BUILT_IN = [each.name for each in registry.models() if not (each.matches or each.language)]
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.parametrize("model", BUILT_IN)
def test_a_constant_is_wrong_on_every_built_in_model(measure, model):
    results = measure(model, "faulty-constant", random_weights=True, examples=2, batch_sizes=(2,))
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


@pytest.mark.hub
def test_resnet18_gives_the_reference_figures(measure, shared_data):
    """Also trap 20: the folders are 302 of the 1,000 classes."""
    data = str(shared_data / "photos")
    (row,) = measure("resnet", "eager-fp32", data=data, examples="all", batch_sizes=(8,)).rows
    assert (row.quality.examples, row.quality.accuracy) == (500, 0.898)
    assert row.quality.f1 == pytest.approx(0.8858, abs=5e-5)


@pytest.mark.hub
def test_int8_resnet18_is_sound_on_photographs(measure, shared_data):
    """Trap 26, on a real model."""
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
