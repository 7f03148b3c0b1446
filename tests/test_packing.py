"""Test that an encoder gives the same answers on a batch's real tokens alone."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from encoders import exported, save_encoder, texts
from photofinish.backends._torch.packing import Packed, can_be_packed, slot_counts

from photofinish.loading.modules import Flat

SMALL = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MASK = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [1, 0, 0, 0, 0], [0, 0, 1, 1, 0]])
BATCH = {"input_ids": torch.arange(20).view(4, 5), "attention_mask": MASK}


def encoder(kind, auto=transformers.AutoModel, **settings):
    settings = SMALL | {"initializer_range": 0.5, "pad_token_id": 0} | settings
    torch.manual_seed(0)
    module = auto.from_config(transformers.AutoConfig.for_model(kind, use_cache=False, **settings))
    return Flat(module, list(BATCH)).eval().requires_grad_(False)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
@pytest.mark.parametrize("slots", [11, 12, 20])
def test_the_layers_see_one_row_of_real_tokens_and_give_the_same_outputs(kind, slots):
    module = encoder(kind, transformers.AutoModelForTokenClassification)
    (expected,) = module(*BATCH.values())
    assert can_be_packed(module, BATCH)
    packed, seen = Packed(module, list(BATCH)), []
    packed.stack.layers[1].register_forward_hook(lambda *call: seen.append(call[2].shape))
    (found,) = packed(torch.arange(slots), *BATCH.values())
    assert seen == [(1, slots, 16)]
    torch.testing.assert_close(found[MASK == 1], expected[MASK == 1], atol=1e-4, rtol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("mpnet", {}), ("modernbert", {}), ("gpt2", {}), ("bert", {"num_attention_heads": 4})],
)
def test_an_encoder_with_another_kind_of_attention_keeps_its_padding(kind, settings):
    assert not can_be_packed(encoder(kind, **settings), BATCH)


@pytest.mark.quick
@pytest.mark.parametrize("positions", [100, 2048, 6400, 2**17 + 1])
def test_the_row_is_never_much_longer_than_the_tokens_in_it(positions):
    counts = slot_counts(positions)
    assert counts[-1] == positions
    assert all(0 < b - a <= max(128, a / 8) for a, b in itertools.pairwise([0, *counts]))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["cudagraph-fp16", "compile-fp16"])
def test_a_packed_row_and_its_export_give_each_text_its_own_outputs(
    measure, server, tmp_path, variant
):
    module, tokenizer = save_encoder(tmp_path / "model")
    (data := tmp_path / "texts.csv").write_text("\n".join(["text", *texts(96, longest=90)]))
    options = {"data": str(data), "examples": 96, "batch_sizes": (32,), "devices": ("cuda",)}
    out = tmp_path / "run.json"
    found = measure(str(tmp_path / "model"), variant, out=out, **options)
    row = found.rows[1]
    assert (row.status, row.reason, row.ran["packed"]) == ("ok", None, True)
    others = texts(40, longest=150)
    expected = [module(**tokenizer(each, return_tensors="pt")).logits[0] for each in others]
    logits = exported(found, row, out, server)("named", others)["logits"]
    assert logits == pytest.approx(np.array(expected), abs=0.15)
