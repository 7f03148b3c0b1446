"""Test that a run prints its verdict first, and that one model's output fits on a screen."""

import dataclasses
import re
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from rows import final, results, row

from photofinish.cli.printing import print_results
from photofinish.report.brief import command_lines
from photofinish.results.schema import (
    Diagnosis,
    Interval,
    Latency,
    Memory,
    Quality,
    Speedup,
    read_results,
)
from photofinish.results.writer import ResultFile

ROOT = Path(__file__).parents[1]
SIZES = (1, 16, 32, 64)
# Each variant has its speed-up. Those within a tenth of each other are too close to call.
CPU = {"eager-fp32": 1, "torchscript-fp32": 1.9, "onnx-fp32": 2, "onnx-int8": 5}
OPENVINO = CPU | {"dynamic-int8": 1.2, "openvino-fp32": 1.5, "openvino-int8": 4.9}
GPU = {
    **{"eager-fp32": 1, "eager-fp16": 1.5, "torchscript-fp16": 2.4, "cudagraph-fp16": 10},
    **{"compile-fp16": 15, "compile-fp8": 12, "onnx-fp16": 3},
    **{"tensorrt-fp16": 15.2, "tensorrt-int8": 21},
}
STAND_IN = {
    "dataset": "crops of two sample photographs",
    "task": "image",
    "checkpoint": "timm/resnet18.a1_in1k",
}
UNTIMED = dict.fromkeys(["latency_ms", "speedup", "memory_mb", "quality"])


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.executable", str(script := tmp_path / ".venv/bin/python"))
    script.parent.mkdir(parents=True)
    script.with_name("photofinish").touch()

    def output(found, details=False):
        file = ResultFile(tmp_path / "results/run-20261229-045620-1234567.json", found)
        models = dict.fromkeys((file, each.scenario, each.model) for each in found.rows)
        print_results(iter(models), [file], details)
        return capsys.readouterr().out

    return output


def disturbed_run(speedups, device, labelled):
    """Builds a run at the default batch sizes, with ties, and on a busy and noisy machine."""
    rows, finals = [], []
    for size in SIZES:
        for name, gain in speedups.items():
            if labelled:
                change = Interval(value=0, low=-0.006, high=0.006)
                quality = Quality(examples=500, f1=0.992, f1_change=change)
            elif "int8" in name:
                loss = Interval(value=0.004, low=0.001, high=0.009)
                quality = Quality(examples=128, agreement=0.953, estimated_loss=loss)
            else:
                loss = Interval(value=0, low=0, high=0.001)
                quality = Quality(examples=128, agreement=1, estimated_loss=loss)
            measured = row(
                name,
                id=f"{name} {size}",
                baseline_id=f"eager-fp32 {size}",
                model="resnet18",
                device=device,
                batch_size=size,
                latency_ms=Latency(
                    median=(42.4 * size if device == "cpu" else 3 + size / 50) / gain
                ),
                memory_mb=Memory(process_peak=170 + 20 * size),
                quality=quality,
                scored_at_batch_size=1 if size > 1 else None,
                waited_share=0.2,
                params={} if labelled else STAND_IN,
                diagnosis=Diagnosis(bound="launch", evidence=["tiny operators"]),
                energy_j=0.01,
            )
            width = 1.15 if name in ("eager-fp16", "dynamic-int8", "onnx-int8") else 1.01
            speedup = Speedup(value=gain, low=gain / width, high=gain * width)
            rows.append(dataclasses.replace(measured, speedup=speedup))
        pairs = ["onnx-fp32 torchscript-fp32", "onnx-int8 openvino-int8"]
        for pair in [*pairs, "tensorrt-fp16 compile-fp16"]:
            if set(pair.split()) <= speedups.keys():
                finals.append(final(*(f"{name} {size}" for name in pair.split()), None))
    return results(*rows, finals=finals)


def tables(text):
    """Returns the cells of each table that a markdown parser finds, line by line."""
    html = MarkdownIt("commonmark").enable("table").render(text)
    return [
        [re.findall(r"<t[hd].*?>(.*?)</t[hd]>", line) for line in table.split("<tr>")[1:]]
        for table in html.split("<table>")[1:]
    ]


def assert_fits(text):
    lines = text.splitlines()
    assert len(lines) <= 39, text
    assert max(map(len, lines)) <= 100, text


@pytest.mark.parametrize(
    ("speedups", "device", "labelled", "count"),
    [
        (CPU, "cpu", True, 2),
        (CPU, "cpu", False, 2),
        (OPENVINO, "cpu", True, 2),
        ({k: v for k, v in OPENVINO.items() if k != "dynamic-int8"}, "cpu", False, 2),
        (OPENVINO, "cpu", False, 1),
        (GPU, "cuda", True, 1),
        (GPU, "cuda", False, 1),
    ],
)
def test_a_default_run_with_ties_and_warnings_fits_on_a_screen(
    printed, speedups, device, labelled, count
):
    text = printed(disturbed_run(speedups, device, labelled))
    assert_fits(text)
    found = tables(text)
    assert len(found) == count
    assert found[0][0][:5] == ["Inference time, ms", *(f"batch {size}" for size in SIZES)]
    assert all([line[0] for line in table[1:]] == list(speedups) for table in found)
    assert any(cell.startswith("Peak memory") for cell in found[-1][0])
    assert ("F1" if labelled else "agreement") in " ".join(found[-1][0])
    assert (
        text.index("eager PyTorch in FP32") < text.index("Inference time") < text.index("Warning")
    )
    for words in ("machine was busy", "times were noisy", "scored at batch 1", "Results: "):
        assert " ".join(text.split()).count(words) == 1, words
    assert "not sound" not in text
    assert (".venv/bin/photofinish run resnet18 --data imagenette" in text) != labelled


@pytest.mark.parametrize(
    "path",
    [p for kind in ("cpu", "gpu", "generation", "training") for p in ROOT.glob(f"results/{kind}*")],
    ids=lambda path: path.stem,
)
def test_each_stored_model_fits_on_a_screen(printed, path):
    stored = read_results(path)
    for model in {each.model for each in stored.rows}:
        rows = [each for each in stored.rows if each.model == model]
        assert_fits(printed(dataclasses.replace(stored, rows=rows)))


def test_a_quality_that_differs_between_batch_sizes_gets_a_column_for_each(printed):
    found = read_results(ROOT / "results/cpu-distilbert.json")
    *_, f1 = tables(printed(found))
    scores = [f"{each.quality.f1:.4f}" for each in found.rows if each.backend == "dynamic-int8"]
    assert f1[0] == ["F1", "batch 1", "batch 16"]
    assert [re.sub("<.*?>", "", cell) for cell in f1[2]] == ["dynamic-int8", *scores]


def test_diagnosis_and_energy_need_details_and_the_verdict_leads_both(printed):
    run = disturbed_run(CPU, "cuda", labelled=True)
    short, whole = printed(run), printed(run, details=True)
    for words in ("tiny operators", "Energy", "What holds each step back"):
        assert words in whole
        assert words not in short
    assert all(text.index("Ship onnx-int8") < text.index("|") for text in (short, whole))


def test_training_keeps_its_bottleneck_and_generation_its_token_rates(printed):
    text = printed(read_results(ROOT / "tests/formats/1/training.json"))
    assert "Bottleneck: the baseline is held back by the overhead of launching" in text
    assert "use a larger batch (batch 32), 3.94×" in " ".join(text.split())
    _, decode, *_ = tables(printed(read_results(ROOT / "tests/results/generation-batches.json")))
    assert decode[0][0] == "Decode, tokens/s"
    assert decode[2][:2] == ["compile-bf16", "2,418"]


def test_rows_with_no_time_or_no_chance_each_get_their_reason(printed):
    def missing(name, status, reason, **fields):
        return dataclasses.replace(row(name, status=status, reason=reason, **fields), **UNTIMED)

    text = printed(
        results(
            row("base"),
            row("lossy", 2, f1=0.8, warnings=["A branch was frozen."]),
            missing("nan", "wrong", "non-finite outputs"),
            missing("a", "unavailable", "install it"),
            missing("b", "unavailable", "install it"),
            missing("late", "timeout", "no time left", left_out=True),
        )
    )
    assert [line[0] for line in tables(text)[0][1:]] == ["base", "lossy"]
    assert {
        "The time budget left out late at batch 4; --resume measures the rest.",
        "† lossy: loses 0.1000 of F1, and the limit is 0.01.",
        "nan gave wrong answers: non-finite outputs.",
        "Unavailable: a and b (install it).",
        "Warning: A branch was frozen. This concerns lossy.",
    } <= set(text.splitlines())


def test_the_next_commands_come_once_for_several_models(printed):
    text = printed(read_results(ROOT / "results/gpu-cnns.json"))
    assert (text.count("## Verdict"), text.count("photofinish pick")) == (3, 1)


@pytest.mark.parametrize("name", ["<script>", "a|b", "*x* _y_ `z`"])
def test_users_text_stays_text(printed, name):
    rows = [
        row("base", f1=None, model=name, params=STAND_IN),
        row(name, 2, f1=None, agreement=0.9, model=name, params=STAND_IN),
    ]
    tokens = MarkdownIt("commonmark").enable("table").parse(printed(results(*rows)))
    inline = [child for token in tokens for child in token.children or ()]
    assert {each.type for each in inline} <= {"text", "softbreak", "strong_open", "strong_close"}
    assert name in [each.content for each in inline]
    assert any(f"run '{name}'" in each.content for each in tokens if each.type == "code_block")


def test_a_long_command_is_continued_so_that_a_shell_reads_the_same_words():
    words = [f"it's word  {number} of many" for number in range(12)]
    text = command_lines([["printf", r"%s\n", *words]], ["a comment"])
    assert max(map(len, text.splitlines())) <= 100
    done = subprocess.run(text, shell=True, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == words
