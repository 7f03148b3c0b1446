"""Test the user's own prompts: the file that holds them, and the figures over them."""

import json

import language
import pytest

from photofinish import InputError
from photofinish.cli.commands import main
from photofinish.loading.prompts import MAX_PROMPTS, read_prompts
from photofinish.report.markdown import report
from photofinish.report.sections import sections
from photofinish.results.schema import read_results

CHAT = [{"role": "system", "content": "be"}, {"role": "user", "content": "hi"}]


def read(tmp_path, content, tokenizer=None, encoding="utf-8"):
    (file := tmp_path / "prompts.jsonl").write_bytes(content.encode(encoding))
    found = read_prompts(str(file), None, tokenizer or language.letter_tokenizer(), 64)
    return [each.tokens for each in found]


@pytest.mark.quick
def test_texts_stay_as_they_are_and_messages_get_the_chat_template(tmp_path):
    tokenizer = language.letter_tokenizer()
    text = tokenizer("a cat")["input_ids"]
    chat = tokenizer("s be [SEP] u hi [SEP] a", add_special_tokens=False)["input_ids"]
    answered = [*CHAT, {"Role": "Assistant", "Content": "no"}]
    lines = ["a cat", {"id": 1, "Prompt": "a cat"}, {"text": "a cat"}, CHAT, {"messages": answered}]
    content = "\r\n\r\n".join(map(json.dumps, lines))
    assert read(tmp_path, content, encoding="utf-8-sig") == [text] * 3 + [chat] * 2


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "has no prompts"),
        ('"a"\n\nplain words', "line 3 of .* is not JSON"),
        ('{"question": "a"}', "line 1 of .* has no prompt"),
        ('["a", "b"]', "has no prompt"),
        ('[{"from": "human", "value": "a"}]', "has no prompt"),
        ('[{"role": "assistant", "content": "a"}]', "has no prompt"),
        ('"\\ud800"', "refuses line 1"),
        (json.dumps("a " * 70), "72 tokens, and the model takes 1 to 64"),
        pytest.param('"a"\n' * (MAX_PROMPTS + 1), "give a sample", id="too many"),
    ],
)
def test_a_line_that_is_no_prompt_is_refused_by_its_number(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.quick
def test_messages_need_a_chat_template(tmp_path):
    (tokenizer := language.letter_tokenizer()).chat_template = None
    with pytest.raises(InputError, match="no chat template"):
        read(tmp_path, json.dumps(CHAT), tokenizer)


def test_every_prompt_is_timed_at_its_own_length(measure, tmp_path):
    model = str(language.checkpoint("gpt2", tmp_path))
    texts = ["a " * (1 + index) for index in range(25)]
    (file := tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, texts)))
    options = {"prompts": str(file), "new_tokens": (3,), "batch_sizes": (1,), "examples": 1}
    found = measure(model, "dynamic-int8", **options)
    for row in found.rows:
        assert (row.status, row.ran["timed_requests"], row.sample.prompt) == ("ok", 25, "a")
        assert row.ttft_ms == row.prefill_ms.median <= row.prefill_ms.p95
        assert row.token_ms.p95 and row.prefill_ms.p99 is None
    text = report(sections(found))
    assert "mine.jsonl, 3 to 27 prompt + 3 new tokens" in text
    assert "Time to the first token, ms: median / p95 / p99" in text
    for more, message in [
        ({"prompt_tokens": (5,)}, "leave out --prompt-tokens"),
        ({"new_tokens": (60,)}, "shorten the longest prompt"),
    ]:
        with pytest.raises(InputError, match=message):
            measure(model, **options | more)


@pytest.mark.slow
def test_a_time_budget_that_cannot_time_every_prompt_keeps_the_rows(shared_server, tmp_path):
    model, out = str(language.checkpoint("llama", tmp_path)), tmp_path / "run.json"
    (file := tmp_path / "many.jsonl").write_text('"a few words"\n"a"\n' * 5000)
    options = ["--prompts", str(file), "--new-tokens", "8", "--batch-sizes", "20", "--threads", "1"]
    options += ["--backends", "uncached-fp32", "--examples", "1", "--time-budget", "40"]
    assert main(["generate", model, *options, "--device", "cpu", "--out", str(out)]) == 0
    baseline, slow = read_results(out).rows
    assert (baseline.status, slow.status) == ("ok", "ok")
    assert slow.ran.get("timed_requests", 0) < 500


def test_a_dry_run_names_the_prompts(shared_server, tmp_path, capsys):
    (file := tmp_path / "mine.jsonl").write_text('"a"')
    command = ["generate", "gpt2", "--prompts", str(file), "--dry-run"]
    assert main(command) == 0
    assert "the prompts of mine.jsonl + 128 new tokens" in capsys.readouterr().out
    assert main([*command, "--prompt-tokens", "8"]) == 2
