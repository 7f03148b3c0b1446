"""Holds the tokens that an export generates in a fresh process against those that were measured."""

import json
from collections.abc import Mapping
from typing import Any

from photofinish.errors import InputError, RowFailure
from photofinish.results.schema import Row
from photofinish.scenarios.generation.specs import RowSpec

REQUEST_FILE, ANSWER_FILE = "request.json", "answer.json"
# The same artifact gives the same tokens on a CPU. A GPU, or other hardware, may round a near tie
# the other way. Each measured token must then be within this many nats of the export's likeliest.
MAX_GAP = 0.5
TRIAL = f"""
import json
predictor, request = predict.Predictor(), json.loads((scratch / "{REQUEST_FILE}").read_bytes())
steps = list(predictor.tokens(request["prompts"]))
answered()
answer = {{"tokens": [list(map(int, each)) for each in zip(*steps)][: len(measured)], "gaps": []}}

def choose(logits):
    tokens = logits.argmax(1).tolist()
    tokens[: len(measured)] = [each[len(answer["gaps"])] for each in measured]
    answer["gaps"].append(max(float(row.max() - row[token]) for row, token in zip(logits, tokens)))
    return tokens

if answer["tokens"] != measured:
    list(predictor.session.stream(request["prompts"], len(steps), choose))
if (predict.HERE / "tokenizer").exists():
    first = request["first"] or "Hello"
    answer["first"] = predict.encode(first, predictor.tokenizer)
    predictor.generate(first, 1)
(scratch / "{ANSWER_FILE}").write_text(json.dumps(answer))
"""


def trial(row: Row) -> str:
    if row.sample is None:
        raise InputError(
            f"the result file kept no tokens of {row.name} to check an export against; run it again"
        )
    return f"measured = {row.sample.tokens!r}{TRIAL}"


def verify(spec: RowSpec, row: Row, same_machine: bool) -> dict[str, Any]:
    """Gives the figures of the check, or raises a `RowFailure` if the export fails it."""
    folder = spec.prepared.folder
    request, answer = (json.loads((folder / e).read_bytes()) for e in (REQUEST_FILE, ANSWER_FILE))
    if request["first"] and answer["first"] != request["prompts"][0]:
        raise RowFailure(
            "failed",
            "the export's tokenizer gives other tokens than the run's, so none was written; a chat "
            "template must not depend on the time",
        )
    assert row.sample is not None
    pairs = zip(answer["tokens"], row.sample.tokens, strict=True)
    matches = [ours == theirs for pair in pairs for ours, theirs in zip(*pair, strict=True)]
    gap = max(answer["gaps"], default=0)
    may_round = spec.lengths.beams == 1 and not (same_machine and spec.device == "cpu")
    if not all(matches) and not (may_round and gap <= MAX_GAP):
        raise RowFailure(
            "failed",
            f"the export generates only {sum(matches)} of the {len(matches)} measured tokens, so "
            "none was written; restore the files and settings of that run, or run it again",
        )
    return {"tokens": len(matches), "same_tokens": sum(matches), "largest_gap": round(gap, 4)}


def finding(checked: Mapping[str, Any]) -> str:
    if checked["same_tokens"] == checked["tokens"]:
        return f"it generates all {checked['tokens']} measured tokens"
    return (
        f"it generates {checked['same_tokens']} of the {checked['tokens']} measured tokens, and "
        f"rates every one within {checked['largest_gap']:g} nats of its own choice"
    )
