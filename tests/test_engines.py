"""Test the engines that bring their own generation loop, on tiny models of real architectures."""

import json

import language
import numpy as np
import onnxruntime
import pytest
import torch
from language import GENAI, LLAMA_CPP
from photofinish.backends._onnx.generation import FAMILIES
from photofinish.backends.llama_cpp_engine import lacking_instructions
from transformers import AutoConfig, AutoModelForCausalLM

from photofinish import InputError, registry
from photofinish.results.schema import KL
from photofinish.scenarios.variants import choose_variants, installed_variants
from photofinish.system.packages import versions

SHORT = {"prompt_tokens": (9,), "new_tokens": (6,), "batch_sizes": (3,), "examples": 2}
LLAMA_3_ROTATION = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0}
LLAMA_3_ROTATION |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_ROTATION |= {"original_max_position_embeddings": 16}
UNEQUAL = ["the quick fox", "a", "it rains today"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(language.checkpoint("llama", tmp_path_factory.mktemp("llama")))


@pytest.fixture
def prompts(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, UNEQUAL)))
    return {"prompts": str(file), "prompt_tokens": None}


def plain_perplexity(model, text):
    ids = torch.tensor(language.letter_tokenizer()(text, add_special_tokens=False)["input_ids"])
    windows = ids[: 2 * 64].view(2, 64)
    return float(AutoModelForCausalLM.from_pretrained(model)(windows, labels=windows).loss.exp())


@GENAI
@torch.no_grad()
def test_engines_give_the_tokens_and_the_perplexity_of_transformers(
    measure, llama, prompts, tmp_path
):
    (file := tmp_path / "text.txt").write_text(text := "some words to be scored " * 20)
    found = measure(llama, "onnx-fp32", "uncached-fp32", data=str(file), **SHORT | prompts)
    encoded = language.letter_tokenizer()(UNEQUAL)["input_ids"]
    right = language.one_by_one(language.load("llama"), encoded, 6)
    for row in found.rows:
        assert (row.status, row.reason, row.sample.tokens) == ("ok", None, right)
        assert row.quality.perplexity == pytest.approx(plain_perplexity(llama, text), 1e-4)
        assert row.quality.scores[KL].value < 1e-5
        assert sum(map(len, row.token_ms.rounds)) == 5 * sum(map(len, row.latency_ms.rounds))
    assert [row.ran.get("scored_in") for row in found.rows] == ["whole windows", None, None]
    assert found.rows[1].artifact_mb > 0


@pytest.mark.parametrize(
    ("eight", "four"),
    [
        pytest.param("onnx-int8", "onnx-int4", marks=GENAI),
        pytest.param("llamacpp-q8", "llamacpp-q4", marks=LLAMA_CPP),
    ],
)
def test_fewer_bits_diverge_more(measure, llama, eight, four):
    _, near, far = measure(llama, eight, four, **SHORT).rows
    assert [(row.status, row.reason) for row in (near, far)] == [("ok", None)] * 2
    assert 0 < 5 * near.quality.scores[KL].value < far.quality.scores[KL].value
    assert [row.ran["precision"] for row in (near, far)] == ["int8", "int4"]


@GENAI
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_listed_family_passes_the_output_check_in_onnx(measure, tmp_path, family):
    sizes = language.LLAMA | {"head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"original_max_position_embeddings": 64} if family == "Phi3" else {}
    sizes |= {"partial_rotary_factor": 1.0} if family == "Phi" else {}
    sizes |= {"sliding_window": 5} if family in ("Gemma2", "Mistral", "Phi3") else {}
    sizes |= {"rope_parameters": LLAMA_3_ROTATION} if family == "Llama" else {}
    kind = family.lower()
    AutoConfig.for_model(kind, architectures=[f"{family}ForCausalLM"], **sizes).save_pretrained(
        tmp_path
    )
    row = measure(str(tmp_path), "onnx-fp32", random_weights=True, **SHORT).rows[1]
    assert (row.status, row.reason) == ("ok", None)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [("t5", {}, "T5ForConditionalGeneration"), ("llama", {"beams": 2}, "leave out --beams")],
)
def test_an_engine_that_cannot_run_a_model_says_why_and_is_no_default(
    measure, tmp_path, name, options, reason
):
    model, options = language.folder(name, tmp_path), SHORT | options | {"random_weights": True}
    for row in measure(model, "onnx-int8", "llamacpp-q8", **options).rows[1:]:
        assert row.status == "unavailable" and reason in row.reason
    assert [row.backend for row in measure(model, **options).rows] == ["eager-fp32", "dynamic-int8"]


def test_an_engine_whose_own_loop_ignores_its_logits_is_wrong(measure, llama):
    row = measure(llama, "repeats-a-token", **SHORT).rows[1]
    assert row.quality.scores[KL].value < 1e-5
    assert row.status == "wrong" and "its own loop chose a token" in row.reason


@pytest.mark.quick
def test_wildcards_take_a_variant_that_only_generates_only_for_generation():
    def chosen(pattern, generates):
        found = choose_variants(installed_variants(), [pattern], {"cpu": "eager-fp32"}, generates)
        return [each.variant for each in found][1:]

    assert chosen("onnx-int*", False) == ["onnx-int8"]
    assert chosen("onnx-int*", True) == ["onnx-int8", "onnx-int4"]
    assert chosen("ONNX-int4", False) == ["onnx-int4"]
    assert registry.variants()["onnx-int8"][1].generates_on == ("cpu",)


@GENAI
def test_the_builder_has_not_replaced_the_gpu_package_of_onnx_runtime():
    if "onnxruntime-gpu" not in versions():
        pytest.skip("no onnxruntime-gpu")
    assert "onnxruntime" not in versions()
    assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()


@GENAI
@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["onnx-fp16", "onnx-int8", "onnx-int4"])
def test_onnx_runtime_generates_on_a_gpu(measure, llama, prompts, variant):
    if "onnxruntime-gpu" not in versions():
        pytest.skip("no onnxruntime-gpu")
    row = measure(llama, variant, devices=("cuda",), **SHORT | prompts).rows[1]
    assert (row.status, row.reason, row.ran["provider"]) == ("ok", None, "CUDAExecutionProvider")


@pytest.mark.quick
def test_a_build_of_llama_cpp_is_slow_if_it_lacks_instructions_of_this_cpu():
    flags = ["sse3", "avx2", "avx512f"]
    assert lacking_instructions(["SSE3", "OPENMP"], flags) == ["AVX2", "AVX512"]
    assert lacking_instructions(["SSE3", "AVX2"], flags[:2]) == []


@LLAMA_CPP
def test_a_gguf_file_races_as_a_candidate_and_must_be_of_the_same_model(measure, llama, tmp_path):
    from photofinish.backends._llamacpp.converter import convert

    torch.manual_seed(1)
    other = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama))
    other.save_pretrained(tmp_path / "other")
    language.letter_tokenizer().save_pretrained(tmp_path / "other")
    files = [tmp_path / "own.GGUF", tmp_path / "other.gguf"]
    for source, file in zip((type(tmp_path)(llama), tmp_path / "other"), files, strict=True):
        convert(source, file)
    _, own, wrong = measure(llama, "eager-fp32", candidates=tuple(map(str, files)), **SHORT).rows
    assert (own.name, own.status, wrong.status) == ("candidate:own.GGUF", "ok", "wrong")
    assert own.quality.scores[KL].value < 1e-4
    assert own.ran["instruction_sets"]
    files[0].write_bytes(np.random.default_rng(0).bytes(999))
    with pytest.raises(InputError, match="cannot read the candidate"):
        measure(llama, candidates=(str(files[0]),), **SHORT)
