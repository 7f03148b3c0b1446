import csv
import dataclasses
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from rows import final, results, row, save

from photofinish.cli.commands import main
from photofinish.report.markdown import report
from photofinish.report.sections import sections
from photofinish.report.text import figure
from photofinish.results.ranking import leaders
from photofinish.results.schema import Latency, Limits, Speedup, read_results

ROOT = Path(__file__).parents[1]


def names(rows, finals=(), **limits):
    return [each.id for each in leaders(rows, finals, Limits(**limits))]


def cells(markdown, name):
    return re.findall(rf"^\| {name} +\| +(.*?) \|$", markdown, re.M)


def test_only_sound_rows_lead():
    rows = [
        row("base"),
        row("fair", 2, f1=0.89),
        row("lossy", 4, f1=0.88),
        row("bad", 8, status="wrong"),
    ]
    assert names(rows) == ["fair"]
    assert names(rows, max_f1_drop=0.05) == ["lossy"]


def test_without_labels_agreement_decides_and_with_random_weights_it_does_not():
    rows = [row("base", f1=None), row("fast", 2, f1=None, agreement=0.98)]
    assert names(rows) == ["base"]
    assert names(rows, min_agreement=0.98) == ["fast"]
    assert names([dataclasses.replace(r, params={"random_weights": True}) for r in rows]) == [
        "fast"
    ]


def test_the_final_overrules_the_rounds():
    rows = [row("base"), row("a", 2.1), row("b", 2)]
    assert names(rows) == names(rows, [final("a", "b", None)]) == ["a", "b"]
    assert names(rows, [final("a", "b", "b")]) == ["b"]


def test_a_row_with_the_lowest_time_is_not_dismissed_on_its_speed_up_alone():
    rows = [row("base"), row("a", 3), row("b", 2, latency_ms=Latency(median=3.5))]
    assert names(rows) == ["a", "b"]


def test_tables_mark_the_best_the_tied_the_unsound_and_the_missing():
    absent = dict.fromkeys(["latency_ms", "speedup", "memory_mb", "quality"])
    gone = dataclasses.replace(row("gone", status="oom", reason="too large"), **absent)
    lossy = row("lossy", 6, f1=0.8, ran={"precision": "int8", "quantized_share": 0.04})
    text = report(
        sections(
            results(
                row("base"), row("a", 3), row("b", 2.9), lossy, gone, finals=[final("a", "b", None)]
            )
        )
    )
    assert cells(text, "a") == [
        "**3.00× (2.97–3.03), 1.00 ms**",
        "**4.00**",
        "**33.3**",
        "**0.9000**",
    ]
    assert cells(text, "b")[1:3] == ["**4.14**", "34.5"]
    assert cells(text, "lossy")[1:] == ["2.00 †", "16.7 †", "0.8000 †"]
    assert cells(text, "gone") == ["oom"] * 4
    assert "- gone at batch 4, oom: too large" in text
    assert "Batch 4: a, 3.00× (2.97–3.03), 4.00 ms; too close to call with b." in text
    assert "changes F1 by -0.1000" in text
    assert "Only 4.0% of its weights are INT8" in text


def test_a_tie_that_no_final_tested_is_not_called_one():
    text = report(sections(results(row("base"), row("a", 3), row("b", 2.9))))
    assert "close to b (no tie-break)" in text


def test_the_report_opens_with_the_verdict_and_says_each_thing_once():
    (found,) = sections(read_results(ROOT / "tests/results/generation-drift.json"))
    text = report([found])
    assert text.split("\n\n")[1].startswith("**Verdict.** The winner is compile-int8.")
    for words in ("not checked", "close to compile-fp8", "times were noisy", "launch GPU work"):
        assert text.count(words) == 1, words
    assert "compile-int8 runs at" not in text
    assert "compile-fp8 runs at 18.2×" in text
    assert cells(text, "compile-bf16")[0] == "523 ms, 13.4×‡ (5.91–30.4)"


def test_the_legend_promises_that_times_give_the_speed_up_only_where_they_do():
    def text(median_ms):
        return report(
            sections(results(row("base"), row("a", 3, latency_ms=Latency(median=median_ms))))
        )

    assert "a speed-up is the ratio of two times" in text(4)
    assert "can differ from the ratio of two times" in text(3.9)


def test_quality_from_another_batch_size_is_mentioned_once():
    rows = (row(name, scored_at_batch_size=1) for name in ("base", "a"))
    assert report(sections(results(*rows))).count("Quality scored at: batch 1") == 1
    assert "Quality scored at" not in report(sections(results(row("base"))))


def test_a_baseline_that_drifted_between_rows_is_pointed_out():
    def text(baseline_ms):
        speedup = Speedup(value=2, low=1.9, high=2.1, baseline_ms=baseline_ms)
        return report(
            sections(results(row("base"), dataclasses.replace(row("a"), speedup=speedup)))
        )

    assert "the baseline took 12.0 to 15.0 ms at batch 4" in text(15)
    assert "drifted" not in text(12.5)


def test_the_f1_table_says_how_to_get_labels_and_random_weights_are_flagged_in_every_table():
    unlabelled = row("base", f1=None, params={"task": "image", "labelled": False})
    assert "--data imagenette" in report(sections(results(unlabelled)))
    text = report(sections(results(row("base", f1=None, params={"random_weights": True}))))
    assert text.count(", with random weights**") == 4


@pytest.mark.parametrize("name", ["<script>", "a|b", "*x* _y_ `z`", "[a](b)", "a\\|b", "&lt;"])
def test_users_text_stays_text(name):
    text = report(sections(results(row(name, model=name))))
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    shown = ["".join(child.content for child in t.children) for t in tokens if t.type == "inline"]
    assert shown[0] == f"{name} on A CPU"
    assert shown.count(name) == 4
    assert "<script>" not in text


@pytest.mark.parametrize(
    ("value", "text"), [(0.012345, "0.0123"), (9.996, "10.0"), (123.4, "123"), (3441.2, "3,441")]
)
def test_figures_have_three_digits(value, text):
    assert figure(value) == text


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "results.json"
    save(path, row("base"), row("a", 2))
    return path


def test_update_rewrites_only_what_is_between_the_markers(saved, tmp_path):
    readme = tmp_path / "README.md"
    readme.write_text("top\n<!-- results:start -->\nstale\n<!-- results:end -->\nbottom\n")
    assert main(["report", str(saved), "--update", str(readme)]) == 0
    text = readme.read_text()
    assert text.startswith("top\n<!-- results:start -->\n\n<details>\n<summary>net on A CPU")
    assert text.endswith("</details>\n\n<!-- results:end -->\nbottom\n")
    assert "stale" not in text
    assert main(["report", str(saved), "--out", str(readme)]) == 2
    readme.write_text("no markers")
    assert main(["report", str(saved), "--update", str(readme)]) == 2
    assert readme.read_text() == "no markers"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "upgrade photofinish"),
        ('"format": 1', '"formal": 1', "format"),
        ('"median": 12.0', '"median": "fast"', "latency_ms.median"),
        ('"median": 12.0', '"median": NaN', "latency_ms.median"),
        ('"batch_size": 4', '"batch_size": 0', "batch_size"),
        ('"status": "ok", ', "", "status"),
        ("}]}", "", "not a photofinish result file"),
    ],
)
def test_a_damaged_result_file_gets_a_message(saved, capsys, old, new, message):
    saved.write_text(saved.read_text().replace(old, new))
    assert main(["report", str(saved)]) == 2
    assert message in capsys.readouterr().err


def test_reports_import_no_heavy_library(saved):
    code = (
        "import sys; from photofinish.cli.commands import main; main(['report', sys.argv[1]]); "
        "assert not {'torch', 'numpy', 'scipy', 'pandas'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code, saved], capture_output=True, check=True)
    assert b"net on A CPU" in output.stdout


def test_a_report_is_utf_8_in_any_locale(saved):
    command = [sys.executable, "-m", "photofinish", "report", saved]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = subprocess.run(command, capture_output=True, check=True, env=ascii_only)
    assert "2.00×" in output.stdout.decode()


def test_csv_keeps_names_as_text_and_prices_a_million(tmp_path, capsys):
    names = ["<script>", "a|b", "=1+1", 'a,"b"']
    path = save(tmp_path / "a.json", *(row(name, f1=0.8, model=name) for name in names))
    assert main(["report", path, "--format=csv", "--price-per-hour=3.6"]) == 0
    found = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [each["model"] for each in found] == ["<script>", "a|b", "'=1+1", 'a,"b"']
    # 3 ms a sample make 3,000 s a million, at 0.001 a second.
    assert float(found[0]["cost_per_million"]) == pytest.approx(3)
    assert float(found[0]["f1_change"]) == pytest.approx(-0.1)


def test_each_machine_takes_its_own_price(saved, capsys):
    assert main(["report", str(saved), "--price-per-hour=cpu=9,a cpu=3.6"]) == 0
    assert cells(capsys.readouterr().out, "a")[-1] == "1.50"
    assert main(["report", str(saved), "--price-per-hour=a cp=4"]) == 2
    assert "there is A CPU" in capsys.readouterr().err


def test_an_older_log_keeps_its_names_and_figures(tmp_path, capsys):
    def entry(name, time_ms, **more):
        figures = {"mean_inference_time_per_batch": time_ms, "max_memory_usage": 321.0}
        flags = {"batch_size": 16, "use_jit": False, "use_fp16": False, "mean_f1": 0.75}
        return {"benchmark_name": f"Benchmark{name}"} | flags | figures | more

    entries = [entry("CUDA", 99), entry("CUDA", 8), entry("CUDA", 4, use_jit=True, use_fp16=True)]
    entries += [entry("CPU", 80, mean_f1=None), entry("TensorPTQ", 1, mean_f1=0.5)]
    entries += [entry("ONNX", 2, use_cuda=True), entry("ONNX", 40, use_cuda=False)]
    (log := tmp_path / "benchmark_log.json").write_text(json.dumps({"resnet": entries}))
    assert main(["report", str(log)]) == 0
    text = capsys.readouterr().out
    found = cells(text, r"BenchmarkCUDA JIT FP16 \(cuda\)")
    assert found == ["2.00× unpaired, 0.250 ms", "4.00", "321", "**0.7500**"]
    assert cells(text, r"BenchmarkONNX FP32 \(cpu\)")[1] == "**40.0**"
    assert cells(text, r"BenchmarkTensorPTQ INT8 \(cuda\)")[1] == "1.00 †"
    assert "median" not in text
    log.write_text(json.dumps({"resnet": entries[2:]}))
    assert main(["pick", str(log)]) == 0
    assert "loses 0.2500 of F1" in capsys.readouterr().out
    log.write_text(json.dumps({"resnet": [*entries, {"batch_size": 1}]}))
    assert main(["report", str(log)]) == 2
    assert "entry 8 of resnet" in capsys.readouterr().err
