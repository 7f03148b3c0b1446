"""Test the layers with narrow weights that decode on a GPU, and the rounding of 4-bit weights."""

import functools
from collections import Counter

import pytest
import torch
from language import CALIBRATION, load
from photofinish.backends._quant.weight_only import to_weight_only
from torch import nn

from photofinish import Decoding, LanguageModel, Layer, ModelRequest, registry
from photofinish.loading.language_models import load_model
from photofinish.loading.language_source import Source
from photofinish.quality.distances import output_error
from photofinish.scenarios.generation.conversion import ConvertedModel
from photofinish.scenarios.generation.prepare import without_stretches_of
from photofinish.scenarios.generation.quality import ERROR_LIMITS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def converted(linear, precision, inputs=()):
    layer = Layer(linear=linear, input_sizes=None, is_output=False, inputs=lambda: inputs)
    return to_weight_only(layer, precision, Counter())


def error_of(found, right):
    return float((found.float() - right.float()).norm() / right.float().norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("precision", "depth", "size", "error"),
    [
        ("bf16", 2600, 2, 0.005),
        ("int8", 2600, 1, 0.01),
        ("fp8", 2600, 1, 0.04),
        ("int4", 4224, 1 / 2 + 4 / 128, 0.08),
        ("int4", 576, 1 / 2 + 4 / 64, 0.08),
        ("int4", 96, 1 / 2 + 4 / 32, 0.08),
        ("int4", 100, 1, 0.01),
    ],
)
@pytest.mark.quick
def test_narrow_weights_give_nearly_the_same_product_for_any_count_of_rows(
    device, precision, depth, size, error
):
    linear = nn.Linear(depth, 301, device=device, dtype=torch.bfloat16)
    layer = converted(linear, precision)
    assert layer.bytes_per_weight == size
    rows = torch.randn(300, 1, depth, device=device, dtype=torch.bfloat16)
    for count in (1, 5, 70, 300):
        assert error_of(layer(rows[:count]), linear(rows[:count])) < error
        # On a GPU, all 300 rows go to PyTorch's product, and fewer to our kernels.
        assert error_of(layer(rows[:count]), layer(rows)[:count]) < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.quick
def test_gptq_loses_far_less_than_plain_rounding_on_inputs_that_it_has_not_seen(device):
    linear, mixing = nn.Linear(256, 64, device=device), torch.randn(24, 256, device=device)
    seen, unseen = torch.randn(2, 2000, 24, device=device) @ mixing + torch.randn(2, 2000, 256).to(
        device
    )
    plain, calibrated = (
        error_of(converted(linear, "int4", inputs)(unseen), linear(unseen))
        for inputs in ((), seen.split(500))
    )
    assert calibrated < 0.5 * plain


@pytest.mark.parametrize("text", [[], list(range(300)) * 2], ids=["own text", "given text"])
def test_a_model_is_calibrated_layer_by_layer_and_the_same_every_time(text):
    def rounded(text):
        counts = Counter()
        convert = functools.partial(to_weight_only, precision="int4", counts=counts)
        found = ConvertedModel(
            load("llama"), Decoding(loads="fp32", convert=convert), CALIBRATION, text
        )
        return torch.cat(
            [e.flatten() for e in found.model.buffers() if e.dtype == torch.uint8]
        ), counts

    (first, counts), (second, _), (plain, plain_counts) = (
        rounded(text),
        rounded(text),
        rounded(None),
    )
    assert (counts, plain_counts) == ({"int4, GPTQ": 8}, {"int4, nearest": 8})
    assert first.equal(second) and not first.equal(plain)


@pytest.mark.quick
def test_stretches_of_the_scored_text_are_not_calibrated_on():
    scored, other = list(range(100)), list(range(200, 260))
    assert without_stretches_of(scored, [7, *scored[20:], *other]) == [7, *other]
    assert without_stretches_of(scored, []) == []


def test_the_output_check_tells_4_bit_rounding_from_a_fault_in_the_random_llama():
    config = registry.find_model("llama2-7b")[1].language(ModelRequest(name="llama2-7b")).config
    # A sixteenth of the width, with weights four times as large, amplifies errors just as much.
    narrow = {"hidden_size": 256, "intermediate_size": 640, "num_attention_heads": 2}
    narrow |= {"initializer_range": 0.08, "vocab_size": 1000}
    model = LanguageModel(checkpoint="", config=config | narrow)
    source = Source(model=model, folder=".", random_weights=True, trust_remote_code=False)
    model, ids = load_model(source, torch.float32, torch.device("cpu")), torch.randint(999, (1, 96))

    def logits():
        return model(ids).logits[0, 64:].numpy()

    right = logits()
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.set_submodule(name, converted(layer, "int4"))
    rounded = output_error(logits(), right)
    for block in model.model.layers:
        block.mlp.down_proj.weight = block.mlp.down_proj.weight.roll(1, 1)
    assert rounded < ERROR_LIMITS["int4"] < output_error(logits(), right)
