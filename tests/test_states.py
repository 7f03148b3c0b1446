"""Sound, not sound and not checked; typed limits; warnings; and intervals, in every report."""

import csv
import dataclasses
import io
import json
import re
from pathlib import Path

import pytest
from rows import results, row, save

from photofinish.cli.commands import main
from photofinish.report.brief import brief
from photofinish.report.markdown import report
from photofinish.report.metrics import interval_text
from photofinish.report.page import fragment, page
from photofinish.report.pick import PickOptions, pick
from photofinish.report.records import records
from photofinish.report.sections import sections
from photofinish.report.text import percent, ratio, rise_interval
from photofinish.results import ranking
from photofinish.results.schema import (
    Interval,
    Latency,
    Limits,
    Quality,
    Score,
    Speedup,
    read_results,
)

ROOT = Path(__file__).parents[1]
SAME_F1 = {"f1": 0.9, "f1_change": Interval(value=0, low=-0.005, high=0.005)}
LOWER_F1 = {"f1": 0.8, "f1_change": Interval(value=-0.1, low=-0.2, high=0)}
SAME_PERPLEXITY = {"perplexity": 20, "perplexity_ratio": Interval(value=1, low=0.99, high=1.01)}
RANDOM, STAND_IN = {"random_weights": True}, {"dataset": "generated reviews"}
DROPOUT = {"unchecked": "the model draws random numbers"}


def scored(quality, params=None, name="base", **fields):
    return row(name, quality=Quality(examples=900, **quality), params=params or {}, **fields)


def visible(html):
    return re.sub(r"(?s)<(script|style)>.*?</\1>", "", html)


@pytest.mark.parametrize(
    ("quality", "params", "typed", "state", "reason"),
    [
        (SAME_F1, {}, {}, "sound", ""),
        ({"agreement": 0.2}, RANDOM, {}, "not checked", "weights are random"),
        ({"agreement": 1}, STAND_IN, {}, "not checked", "stand-in data (generated reviews)"),
        ({"agreement": 0.9}, STAND_IN, {}, "not sound", "90.0% of predictions"),
        (SAME_F1, {"older_log": True}, {}, "not checked", "older log"),
        ({"output_error": 0}, {}, {}, "not checked", "not scored"),
        ({"losses": [2, 1]}, {}, {}, "not checked", "training steps"),
        (SAME_F1 | {"beats_chance": False}, {}, {}, "not checked", "guessing"),
        (SAME_F1 | {"beats_chance": False, "cosine": 1}, {}, {}, "sound", ""),
        (DROPOUT | {"agreement": 0.5}, {}, {}, "not checked", "draws random numbers"),
        (DROPOUT | {"cosine": 0.5, "output_error": 1}, {}, {}, "not checked", "draws random"),
        (DROPOUT | LOWER_F1, {}, {}, "not sound", "loses 0.1000"),
        (DROPOUT | {"agreement": 0.5}, {}, {"min_agreement": 0.9}, "not sound", "50.0%"),
        (SAME_F1 | {"output_error": 0.355}, {}, {}, "sound", ""),
        (SAME_F1 | {"output_error": 0.355}, {}, {"max_output_error": 0.1}, "not sound", "0.355"),
        (SAME_F1 | {"least_cosine": 0.9}, {}, {}, "sound", ""),
        (SAME_F1 | {"least_cosine": 0.9}, {}, {"min_cosine": 0.95}, "not sound", "0.9000"),
        (SAME_F1 | {"agreement": 0.9}, {}, {"min_agreement": 0.95}, "not sound", "90.0%"),
        ({"agreement": 0.2}, RANDOM, {"min_agreement": 0.5}, "not sound", "20.0%"),
        (SAME_PERPLEXITY | {"agreement": 0.9}, {}, {}, "sound", ""),
        (SAME_PERPLEXITY | {"agreement": 0.9}, {}, {"min_agreement": 0.95}, "not sound", "90.0%"),
        (SAME_F1 | {"further_error": 0.355}, {}, {}, "not sound", "0.355"),
        (SAME_F1 | {"further_cosine": 0.9}, {}, {}, "not sound", "0.9000"),
        ({"agreement": 1}, {}, {"max_f1_drop": 0.1}, "not checked", "no F1 for --max-f1-drop"),
    ],
)
def test_a_row_has_one_of_three_states_and_a_reason(quality, params, typed, state, reason):
    limits = Limits().with_options(typed)
    found = sections(dataclasses.replace(results(scored(quality, params)), limits=limits))
    (record,) = records(found)
    assert (record["state"], record["sound"]) == (state, state == "sound")
    assert reason in (record["reason"] or "")
    assert (record["reason"] or "") in report(found)
    assert pick(found[0], PickOptions()).to_dict()["state"] == (
        None if state == "not sound" else state
    )


@pytest.mark.parametrize(
    ("quality", "fields", "typed", "needed"),
    [
        ({"agreement": 0.9}, {}, {}, True),
        ({"agreement": 0.9, "output_error": 0.05}, {}, {"max_output_error": 0.1}, True),
        ({"agreement": 0.9, "output_error": 0.2}, {}, {"max_output_error": 0.1}, False),
        ({"agreement": 0.9, "further_error": 0.2}, {}, {}, False),
        ({"agreement": 0.9}, {}, {"min_agreement": 0.99}, False),
        ({"agreement": 0.9}, {"status": "wrong"}, {}, False),
        ({"agreement": 0.9}, {"params": {"dataset": "photos"}}, {}, False),
        ({"agreement": 0.9}, {"params": STAND_IN | RANDOM}, {}, False),
        ({"agreement": 0.9, "cosine": 0.5}, {}, {}, False),
        ({"agreement": 1}, {}, {}, False),
    ],
)
def test_real_data_is_asked_for_only_if_the_default_agreement_alone_stops_a_row(
    quality, fields, typed, needed
):
    limits = Limits().with_options(typed)
    judged = scored(quality, **{"params": STAND_IN} | fields)
    assert ranking.needs_real_data(judged, limits) == needed
    assert ("real data could" in (ranking.why_unsound(judged, limits) or "")) == needed
    if needed:
        assert ranking.leaders([judged], [], limits) == []


def test_a_copy_whose_bytes_were_all_compared_is_sound():
    copies = read_results(ROOT / "results/copyout-gpu.json")
    states = {ranking.state_of(each, copies.limits) for each in copies.rows if each.status == "ok"}
    assert states == {"sound"}


def test_no_report_calls_a_row_with_random_weights_sound():
    stored = read_results(ROOT / "tests/results/generation-drift.json")
    found = sections(stored)
    chosen = pick(found[0], PickOptions())
    printed = brief(found[0], ["photofinish"], 39)
    for text in (report(found), printed, visible(page(found * 2)), fragment(found), str(chosen)):
        assert "not checked: the weights are random" in text
        assert not re.search(r"(?<!not )\bsound\b", text)
    assert chosen.backend == "compile-int8"
    assert chosen.to_dict()["unchecked"] == "the weights are random"


def test_a_typed_limit_is_refused_only_if_no_row_asked_about_has_its_figure(tmp_path, capsys):
    plain = row("base", f1=None, id="other", baseline_id="other", model="unlabelled")
    path = save(tmp_path / "a.json", row("base"), plain)
    for command in (
        ["report", path, "--min-cosine=0.9"],
        ["pick", path, "--min-cosine=0.9"],
        ["pick", path, "--model=unlabelled", "--max-f1-drop=0.1"],
    ):
        assert main(command) == 2
        assert f"{command[-1].partition('=')[0]} cannot be applied" in capsys.readouterr().err
    assert main(["report", path, "--max-f1-drop=0.1", "--format=csv"]) == 0
    lines = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [each["state"] for each in lines] == ["sound", "not checked"]


def test_a_warning_appears_once_with_its_rows_and_leads_the_winners_doubts():
    warning = "The trace froze the branch at net.py, line 7."
    warned = (row(name, speed, warnings=[warning]) for name, speed in (("a", 2), ("b", 4)))
    found = sections(results(row("base"), *warned))
    for text in (report(found), page(found), fragment(found)):
        assert text.count(warning) == 1
        assert f"{warning} This concerns a and b at batch 4." in text
    assert [each["warnings"] for each in records(found)] == [None, warning, warning]
    assert pick(found[0], PickOptions()).doubts[0] == warning


def test_a_stored_f1_interval_of_no_width_gets_the_rule_of_three_everywhere(capsys):
    # None of the 40 predictions changed, and 3 / 40 is 0.075.
    path = str(ROOT / "tests/formats/1/project/run.json")
    assert main(["report", path]) == 0
    assert "95% interval -0.0750 to +0.0750" in capsys.readouterr().out
    assert main(["pick", path, "--backends=onnx-int8"]) == 0
    text = capsys.readouterr().out
    assert "-0.0750 to +0.0750" in text
    assert "can hide a loss of 0.0750; it takes about 300." in text
    assert main(["pick", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["row"]["quality"]["f1_change"]["low"] == -0.075
    assert records(sections(read_results(Path(path))))[-1]["f1_change_high"] == 0.075


def test_rounding_does_not_close_an_interval():
    change = Interval(value=0, low=-3e-5, high=3e-5)
    assert interval_text(Score(value=0.9), change) == "-0.00003 to +0.00003"
    narrow = Interval(value=1, low=0.9999, high=1.0001)
    assert rise_interval(narrow) == "-0.01% to +0.01%"
    assert percent(narrow) == "100% (99.99–100.01)"
    assert ratio(Interval(value=2, low=1.999, high=2.001)) == "2.00× (1.999–2.001)"


def test_one_round_has_no_interval_and_its_winner_is_doubted():
    rows = [
        dataclasses.replace(
            row(name),
            latency_ms=Latency(median=12 / gain, rounds=[[12 / gain]]),
            speedup=Speedup(value=gain, low=gain, high=gain),
        )
        for name, gain in (("base", 1), ("a", 2))
    ]
    found = sections(results(*rows))
    of_f1 = r"95% interval( on the change in F1| -0\.1000 to)"
    assert "95% interval" not in re.sub(of_f1, "", report(found) + visible(page(found)))
    assert records(found)[1]["speedup_low"] is None
    assert "no difference in speed is certain" in str(pick(found[0], PickOptions()))
