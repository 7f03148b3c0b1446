"""Test runs of language models, and the reports of their rows."""

import csv
import dataclasses
import io
import json

import language
import numpy as np
import psutil
import pytest
from rows import results, row, save
from scipy.special import softmax
from scipy.stats import entropy
from transformers import AutoTokenizer

from photofinish import InputError, ModelRequest
from photofinish.cli.commands import main
from photofinish.datasets.data_spec import spec_of
from photofinish.loading import texts
from photofinish.measure.jobs import Timed
from photofinish.report import compare
from photofinish.report.brief import brief
from photofinish.report.markdown import report
from photofinish.report.page import page
from photofinish.report.pick import PickOptions, pick
from photofinish.report.records import to_csv
from photofinish.report.sections import sections
from photofinish.results.ranking import why_unsound
from photofinish.results.schema import KL, Ceilings, Interval, Latency, Limits, Quality, Sample
from photofinish.scenarios.generation.figures import figures
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.quality import judge
from photofinish.scenarios.generation.variants import baseline_on

DISTILGPT2 = "distilbert/distilgpt2"
SHORT = {"random_weights": True, "prompt_tokens": (6,), "new_tokens": (5,), "batch_sizes": (2,)}


def generated(name, speedup=1.0, rise=1.0, ttft_ms=5.0, prompt=128, **fields):
    ratio = Interval(value=rise, low=rise - 0.005, high=rise + 0.005)
    measured = {
        "id": f"{name}{prompt}",
        "baseline_id": f"base{prompt}",
        "scenario": "generation",
        "params": {"prompt_tokens": prompt, "new_tokens": 10, "beams": 1, "phase": "both"},
        "ttft_ms": ttft_ms,
        "prefill_ms": Latency(median=ttft_ms, rounds=[[ttft_ms], [ttft_ms * 1.001]]),
        "prefill_tokens_per_s": 4e3 * prompt / ttft_ms,
        "token_ms": Latency(median=1 / speedup),
        "decode_tokens_per_s": 4e3 * speedup,
        "quality": Quality(examples=99, perplexity=50 * rise, perplexity_ratio=ratio, agreement=1),
    }
    return row(name, speedup, **measured | fields)


def test_run_sends_a_language_model_to_generation_and_sweeps_its_lengths(measure, tmp_path):
    model = language.folder("gpt2", tmp_path)
    found = measure(model, "dynamic-int8", "torchscript-fp32", **SHORT | {"new_tokens": (5, 1)})
    _, single, _, eager, quantized, scripted = found.rows
    assert {each.scenario for each in found.rows} == {"generation"}
    assert (scripted.status, "does not generate" in scripted.reason) == ("unavailable", True)
    assert single.ttft_ms == single.latency_ms.median
    assert single.decode_tokens_per_s is None
    for each in (eager, quantized):
        assert (each.status, each.quality.perplexity, each.quality.examples) == ("ok", None, 10)
        assert sum(map(len, each.token_ms.rounds)) == 4 * sum(map(len, each.latency_ms.rounds))
        assert 0 < each.ttft_ms < each.latency_ms.median
        assert 0 < each.ceilings.decode_share < 1
    # A token's keys and values take 2,048 bytes. Only the static cache has room for the last one.
    assert [r.ran["kv_cache_bytes"] for r in (eager, quantized)] == [2048 * 10, 2048 * 11]
    assert quantized.ran["quantized_share"] == 1
    assert 0 < quantized.quality.output_error < 0.1
    assert quantized.decode_speedup.paired
    assert len(sections(found)) == 2


@pytest.mark.quick
def test_only_new_tokens_count_and_the_first_belongs_to_prefill():
    """Counting the prompt's tokens, or the first new one, would inflate the decode rate."""
    ran = {"kv_cache_bytes": 2**20, "prefill_flops": 10**11, "bytes_per_step": 10**9}
    ceilings = Ceilings(bandwidth_gb_s=400, tflops=4)
    planned = row("base", batch_size=2, ran=ran, ceilings=ceilings, energy_j=10)
    timed = Timed([[140.0], [140.0]], [[[10.0] * 4]] * 2)
    found = figures(planned, timed, None, lengths=Lengths(prompt_tokens=100, new_tokens=5))
    assert (found.ttft_ms, found.prefill_tokens_per_s) == (100, 2000)
    assert (found.token_ms.median, found.decode_tokens_per_s) == (10, 200)
    assert (found.ceilings.decode_share, found.ceilings.prefill_share) == (0.25, 0.25)
    assert (found.joules_per_token, found.memory_mb.kv_cache) == (2, 1)


@pytest.mark.quick
def test_decode_runs_alone_with_beams_and_its_profile_has_no_prefill(measure, tmp_path):
    options = SHORT | {"phase": "decode", "beams": 2, "profile": tmp_path / "profile"}
    found = measure(language.folder("t5", tmp_path), "dynamic-int8", **options).rows
    assert [(r.status, r.ttft_ms, r.decode_tokens_per_s > 0) for r in found] == [
        ("ok", None, 1)
    ] * 2
    traces = list((tmp_path / "profile").glob("*.json"))
    assert len(traces) == 2
    for trace in traces:
        names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
        assert names.count("token") == 5 * names.count("decode") == 5 * names.count("step") > 0
        assert "prefill" not in names


def test_counts_of_calls_can_be_fixed_and_any_scenario_profiled(measure, tmp_path):
    options = {"warmup": 3, "iterations": 47, "profile": tmp_path}
    for each in measure("digits", "torchscript-fp32", **options).rows:
        assert (sum(map(len, each.latency_ms.rounds)), each.warmup_calls) == (47, 3)
        (table,) = tmp_path.glob(f"digits-{each.backend}-*.txt")
        assert "conv" in table.read_text()
    once = measure("digits", "torchscript-fp32", iterations=1, warmup=0).rows[1]
    assert once.speedup.low == once.speedup.high > 0


def test_a_compiled_row_compiles_each_kind_of_block_once(measure, tmp_path):
    model = language.folder("llama", tmp_path, num_hidden_layers=3)
    compiled = measure(model, "compile-fp32", **SHORT).rows[1]
    assert (compiled.status, compiled.quality.same_tokens) == ("ok", 1)
    assert (compiled.ran["graphs"], compiled.ran["graph_breaks"]) == (2, 0)
    assert compiled.ran["merged_layers"] == 3 * 5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant", ["cudagraph-fp16", "compile-bf16", "compile-int8", "compile-fp8", "compile-int4"]
)
def test_gpu_variants_generate_from_a_graph(measure, tmp_path, variant):
    model = language.folder("t5" if "graph" in variant else "llama", tmp_path)
    options = SHORT | {"devices": ("cuda",), "profile": tmp_path}
    fast = measure(model, variant, **options).rows[1]
    assert (fast.status, fast.reason, fast.ran["cuda_graph"]) == ("ok", None, True)
    assert 0 < fast.ttft_ms < fast.latency_ms.median
    assert "_attend" in next(tmp_path.glob(f"*{variant}*.txt")).read_text()


def test_a_batch_that_does_not_fit_is_a_row_and_the_run_goes_on(measure, tmp_path):
    # The logits of the large batch alone take a terabyte. With `force`, it is tried anyway.
    model = language.folder("gpt2", tmp_path, vocab_size=2**22, hidden_size=4, num_hidden_layers=1)
    options = SHORT | {"batch_sizes": (1, 65536), "prompt_tokens": (1,), "new_tokens": (1, 2)}
    found = measure(model, "eager-fp32", preflight=True, force=True, **options)
    assert [each.status for each in found.rows] == ["ok", "oom"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_tokens": (8, 4000), "new_tokens": (97,)}, "context of llama2-7b, which is 4096"),
        ({"prune": 0.2, "input_shape": (3,)}, "leave out --prune, --input-shape"),
        ({"phase": "prefill", "new_tokens": (9,)}, "leave out --new-tokens"),
        ({"phase": "decode", "new_tokens": (1,)}, "2 or more"),
        ({"outputs": "values"}, "only generates"),
    ],
)
def test_what_cannot_be_generated_is_refused_before_anything_loads(measure, options, message):
    with pytest.raises(InputError, match=message):
        measure("llama2-7b", random_weights=True, **options)


@pytest.mark.parametrize("options", [{"scenario": "generation"}, {"new_tokens": (4,)}])
def test_a_classifier_does_not_generate(measure, options):
    with pytest.raises(InputError, match="does not generate text"):
        measure("digits", **options)


def test_a_model_too_large_for_fp32_gets_a_stated_16_bit_baseline(measure, tmp_path):
    memory = psutil.virtual_memory().total
    assert [baseline_on("cpu", memory // n, None) for n in (8, 4)] == ["eager-fp32", "eager-bf16"]
    options = SHORT | {"baseline": "eager-bf16"}
    found = measure(language.folder("llama", tmp_path), "eager-fp32", **options)
    assert [(r.is_baseline, r.status) for r in found.rows] == [(True, "ok"), (False, "ok")]
    assert "Baseline: eager-bf16 on cpu" in report(sections(found))


@pytest.mark.hub
@pytest.mark.slow
def test_distilgpt2_has_its_reference_perplexity_and_int8_keeps_it(measure, shared_data):
    options = {"prompt_tokens": (8,), "new_tokens": (2,), "batch_sizes": (8,), "examples": None}
    text = str(shared_data / "prose.txt")
    eager, quantized = measure(DISTILGPT2, "dynamic-int8", data=text, **options).rows
    assert (eager.quality.perplexity, eager.quality.examples) == (pytest.approx(71.51, 1e-3), 2040)
    assert quantized.quality.perplexity == pytest.approx(71.51, 0.02)
    assert (quantized.backend, quantized.status) == ("dynamic-int8", "ok")


@pytest.mark.hub
def test_a_text_is_read_however_it_was_saved_and_other_files_are_refused(tmp_path):
    tokenizer, text = AutoTokenizer.from_pretrained(DISTILGPT2), "A café by the river.\n" * 9
    (path := tmp_path / "a.TXT").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    options = ModelRequest(name=DISTILGPT2)
    tokens = texts.read_tokens(spec_of(str(path), options), tokenizer, None)
    assert tokens == tokenizer(text)["input_ids"]
    faults = {"b.txt": (b"\n" * 99, "0 tokens"), "c.txt": (text.encode("cp1252"), "UTF-8")}
    for name, (content, message) in (faults | {"d.csv": (b"text\nFine", "plain text")}).items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=message):
            texts.read_tokens(spec_of(str(tmp_path / name), options), tokenizer, 256)


@pytest.mark.quick
def test_a_row_that_raises_perplexity_too_much_cannot_win(tmp_path, capsys):
    rows = generated("base"), generated("ruined", 4, 1.03), generated("good", 2, 1.01, ttft_ms=9)
    path = save(tmp_path / "run.json", *rows)

    def winner(*options):
        assert main(["pick", path, "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    assert winner()["backend"] == "good"
    assert winner()["lost"][0]["reason"] == "raises perplexity by 3.0%, and the limit is 2%"
    assert winner("--max-perplexity-rise", "0.05")["backend"] == "ruined"
    assert winner("--max-ttft-ms", "6")["backend"] == "base"
    assert main(["pick", path, "--max-token-ms", "0.4"]) == 1
    assert main(["pick", path, "--export", str(tmp_path / "out")]) == 2


@pytest.mark.quick
def test_kl_divergence_is_scipys_and_shows_damage_that_perplexity_hides():
    generator = np.random.default_rng(0)
    right = 3 * generator.standard_normal((160, 50))
    damaged = right + 0.5 * generator.standard_normal(right.shape)
    tokens, losses = np.zeros((1, 4)), np.ones(160)
    reference, outputs = ([tokens, right[None], losses, losses, each] for each in (right, damaged))
    quality, fault = judge(outputs, reference, reference, arithmetic="int8")
    expected = entropy(softmax(right, 1), softmax(damaged, 1), axis=1).mean()
    change = quality.scores[KL].change
    assert (fault, quality.perplexity_ratio.value) == (None, 1)
    assert change.low < change.value == pytest.approx(expected, rel=1e-3)
    unsound = why_unsound(generated("damaged", quality=quality), Limits())
    assert unsound == f"raises KL divergence by {expected:.4f}, and the limit is 0.02"
    assert not why_unsound(generated("damaged", quality=quality), Limits(max_kl=change.high))


@pytest.mark.quick
def test_both_texts_stand_side_by_side_and_stay_text():
    def wrote(name, speedup, text):
        return generated(name, speedup, sample=Sample(tokens=[[1]], prompt="<b>Say</b>", text=text))

    found = sections(results(wrote("base", 1, "a | b"), wrote("fast", 2, "<script>x\n*y*")))
    assert "| a \\| b | &lt;script&gt;x \\*y\\* |" in report(found)
    assert "base wrote" in brief(found[0], ["photofinish"], 50)
    html = page(found)
    assert "<pre>&lt;script&gt;x\n*y*</pre>" in html and "&lt;b&gt;Say" in html


def test_lengths_are_reported_and_picked_apart(tmp_path, capsys):
    rows = [generated(n, s, prompt=p) for p in (16, 512) for n, s in (("base", 1), ("b", p / 32))]
    path = save(tmp_path / "run.json", *rows)
    assert main(["pick", path, "--json"]) == 2
    assert "name one with --prompt-tokens" in capsys.readouterr().err
    for prompt, backend in (("16", "base"), ("512", "b")):
        assert main(["pick", path, "--json", "--prompt-tokens", prompt]) == 0
        assert json.loads(capsys.readouterr().out)["backend"] == backend
    found = sections(results(*rows), prices={"": 3.6})
    assert "## net (512 prompt + 10 new tokens) on A CPU" in report(found)
    first = next(csv.DictReader(io.StringIO(to_csv(found))))
    assert (first["prompt_tokens"], first["ttft_ms"], first["perplexity"]) == ("16", "5.0", "50.0")
    # The row makes 4 sequences of 10 tokens in 12 ms, and a second costs 0.001.
    assert float(first["cost_per_million"]) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("change", "regressions"),
    [
        ({}, []),
        ({"ttft_ms": 7.0}, ["slower prefill (+40%)"]),
        ({"rise": 1.015}, ["higher perplexity"]),
    ],
)
def test_compare_judges_each_phase_and_the_perplexity(change, regressions):
    other, limits = generated("base", 0.1, prompt=512), Limits(max_perplexity_rise=0.01)
    old = dataclasses.replace(results(generated("base", rise=0.99), other), limits=limits)
    new = results(other, generated("base", **{"rise": 0.99} | change))
    found = [each.regressions for each in compare.changes(old, new, 5)]
    assert [[words for words in each if "sound" not in words] for each in found] == [
        [],
        regressions,
    ]


def test_graphs_are_ranked_by_their_own_times_whatever_the_baseline_did_meanwhile():
    def graphed(name, median_ms, speedup):
        return generated(name, speedup, latency_ms=Latency(median=median_ms), ran={"cuda_graph": 1})

    rows = [graphed("wide", 5.2, 19), graphed("int8", 3.25, 15), graphed("fp8", 3.43, 18)]
    (section,) = sections(results(generated("base"), *rows))
    assert [each.backend for each in section.groups[0].leaders] == ["int8", "fp8"]
    assert pick(section, PickOptions()).lost == []


def test_a_rematch_overrules_what_the_files_say_of_a_phase():
    old, new = results(generated("base")), results(generated("base", ttft_ms=7.0))
    rematched = {"base128": Interval(value=1, low=0.99, high=1.01)}
    assert compare.changes(old, new, 5, rematched)[0].regressions == []
