"""The view of each scenario, and the choice among sections that have a winner."""

from collections.abc import Mapping, Sequence
from typing import Any

from photofinish.errors import InputError
from photofinish.report.scenarios import copyout, estimate, generation, inference, training
from photofinish.report.scenarios.view import Race, Sheet
from photofinish.report.sections import Section
from photofinish.report.text import listed
from photofinish.results import LENGTHS, Row

RACES = {"inference": inference.VIEW, "generation": generation.VIEW, "training": training.VIEW}
SHEETS = {"estimate": estimate.VIEW, "copyout": copyout.VIEW}


def race_of(rows: Row | Section) -> Race:
    return RACES.get(rows.scenario, inference.VIEW)


def sheet_of(rows: Row | Section) -> Sheet | None:
    return SHEETS.get(rows.scenario)


def matching(found: Sequence[Section], asked: Mapping[str, Any]) -> list[Section]:
    """`asked` may name a `model`, a `scenario`, a `machine`, and a language model's lengths."""
    if not (found := [each for each in found if not sheet_of(each)]):
        raise InputError(
            "estimates and copy-outs have no winner to pick; see `photofinish report`, "
            "or measure with `photofinish run` or `train`"
        )
    wanted = [
        section
        for section in found
        if asked.get("scenario") in (None, section.scenario)
        and asked.get("model") in (None, section.model)
        and asked.get("machine") in (None, section.rows[0].machine)
        and all(asked.get(key) in (None, section.rows[0].params.get(key)) for key in LENGTHS)
    ]
    if not wanted:
        raise _which(found)
    return wanted


def one_model(found: Sequence[Section], asked: Mapping[str, Any]) -> Section:
    if len(wanted := matching(found, asked)) > 1:
        raise _which(wanted)
    return wanted[0]


def _which(found: Sequence[Section]) -> InputError:
    flags = ["--model"] if len({each.model for each in found}) > 1 else []
    kinds = {(each.model, each.scenario) for each in found}
    flags += ["--scenario"] * (len(kinds) > len({each.model for each in found}))
    flags += [
        f"--{key.replace('_', '-')}"
        for key in LENGTHS
        if len({str(value) for each in found if (value := each.rows[0].params.get(key))}) > 1
    ]
    flags += ["--machine"] * (len({each.rows[0].machine for each in found}) > 1)
    names = ", ".join(each.name for each in found)
    return InputError(f"the results are of {names}; name one with {listed(flags or ['--model'])}")
