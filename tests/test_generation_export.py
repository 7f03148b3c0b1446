"""Test the exports of language models, in processes that cannot import photofinish."""

import json
import subprocess
import sys
from dataclasses import replace

import language
import pytest
from language import GENAI, LLAMA_CPP

from photofinish import InputError
from photofinish.errors import RowFailure
from photofinish.request import Origin
from photofinish.results.schema import Sample
from photofinish.runs.export import export

CHAT = [{"role": "user", "content": "tell me"}]
SCRIPT = f"""
import json, sys
sys.modules["photofinish"] = None
import predict
predictor = predict.Predictor()
next(predictor.stream("an answer that nobody reads to its end"))
found = {{
    "text": predictor.generate({CHAT}),
    "pieces": list(predictor.stream({CHAT})),
    "batch": predictor.generate_batch([{CHAT}, "hello there you", {CHAT}]),
    "long": [step[0] for step in predictor.tokens([list(range(5, 45))], 20)],
}}
print(json.dumps(found))
"""


@pytest.fixture
def measured(measure, tmp_path):
    def measured(name, variant, **options):
        model = str(language.checkpoint(name, tmp_path))
        (file := tmp_path / "chat.jsonl").write_text(f'{json.dumps(CHAT)}\n"hello there you"\n"x"')
        sizes = {"new_tokens": (6,), "batch_sizes": (2,), "examples": 1}
        results = measure(model, variant, prompts=str(file), **sizes | options)
        assert (results.rows[-1].status, results.rows[-1].reason) == ("ok", None)
        return results.rows[-1], Origin(results=results, path=tmp_path / "run.json")

    return measured


def on_gpu(variant):
    return pytest.param("llama", variant, {"devices": ("cuda",)}, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("name", "variant", "options"),
    [
        ("gpt_neo", "dynamic-int8", {}),
        pytest.param("llama", "onnx-fp32", {}, marks=GENAI),
        pytest.param("llama", "llamacpp-q8", {}, marks=LLAMA_CPP),
        pytest.param("llama", "eager-fp32", {}, marks=pytest.mark.slow),
        pytest.param("t5", "dynamic-int8", {"beams": 2}, marks=pytest.mark.slow),
        pytest.param("llama", "compile-fp32", {}, marks=pytest.mark.slow),
        *map(on_gpu, ["cudagraph-bf16", "compile-int4"]),
    ],
)
def test_an_export_generates_and_streams_the_measured_text(
    measured, server, tmp_path, name, variant, options
):
    row, origin = measured(name, variant, **options)
    checked = export(row, origin, folder := tmp_path / "deploy", False, server)
    assert checked["tokens"] == 12
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["text"] == "".join(found["pieces"]) == found["batch"][2]
    assert len(found["pieces"]) > 1 and len(found["long"]) == 20
    if row.device == "cpu":
        assert (checked["same_tokens"], found["batch"][0]) == (12, row.sample.text)
    if variant.endswith("fp32"):
        assert [found["long"]] == language.one_by_one(language.load(name), [list(range(5, 45))], 20)


def test_an_export_that_gives_other_tokens_than_its_row_is_not_written(measured, server, tmp_path):
    row, origin = measured("gpt2", "eager-fp32")
    other = Sample(tokens=[[token + 1 for token in each] for each in row.sample.tokens])
    with pytest.raises(RowFailure, match="only 0 of the 12 measured tokens"):
        export(replace(row, sample=other), origin, tmp_path / "deploy", False, server)
    with pytest.raises(InputError, match="kept no tokens"):
        export(replace(row, sample=None), origin, tmp_path / "deploy", False, server)
    assert not (tmp_path / "deploy").exists()
