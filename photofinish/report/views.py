"""The table of the scenarios' views, and the selection of sections for `pick`."""

from collections.abc import Mapping, Sequence
from typing import Any

from photofinish.errors import InputError
from photofinish.report.scenarios import (
    capacity,
    copyout,
    estimate,
    generation,
    inference,
    training,
)
from photofinish.report.scenarios.view import Answer, RankedView, TableView
from photofinish.report.sections import Section
from photofinish.report.text import listed
from photofinish.results import ranking
from photofinish.results.schema import LENGTHS, Row

# A new scenario needs one line here. Without it, its rows are shown like those of inference.
VIEWS: dict[str, RankedView | TableView] = {
    "inference": inference.VIEW,
    "generation": generation.VIEW,
    "training": training.VIEW,
    "estimate": estimate.VIEW,
    "copyout": copyout.VIEW,
    "capacity": capacity.VIEW,
}
DEFAULT_VIEW = inference.VIEW
# The names of the scenarios that `pick` takes.
PICKED = tuple(name for name, view in VIEWS.items() if isinstance(view, RankedView) or view.answer)


def ranked_view(rows: Row | Section) -> RankedView:
    """Returns the scenario's view if it has a winner, and otherwise the default view."""
    view = VIEWS.get(rows.scenario)
    return view if isinstance(view, RankedView) else DEFAULT_VIEW


def table_view(rows: Row | Section) -> TableView | None:
    """Returns the scenario's view if it has tables of its own."""
    view = VIEWS.get(rows.scenario)
    return view if isinstance(view, TableView) else None


def answer_of(rows: Row | Section) -> Answer | None:
    view = table_view(rows)
    return view.answer if view else None


def has_winner(section: Section) -> bool:
    return not table_view(section) or bool(answer_of(section))


def matching(found: Sequence[Section], asked: Mapping[str, Any]) -> list[Section]:
    """Returns the sections that have a winner and match `asked`.

    `asked` may name a `model`, a `scenario`, a `machine`, and a language model's lengths. It may
    also hold limits, which must apply to some row of the sections that match.
    """
    if not (found := list(filter(has_winner, found))):
        titles = listed(
            v.title for v in VIEWS.values() if isinstance(v, TableView) and not v.answer
        )
        raise InputError(
            f"{titles} have no winner to pick; see `photofinish report`, "
            "or measure with `photofinish run` or `train`"
        )
    if not asked.get("scenario"):
        # Rows that others are based on were only a step on the way to those.
        sources = {row.based_on for section in found for row in section.rows}
        found = [each for each in found if not any(row.id in sources for row in each.rows)]
    # A file may have a model's capacity under several limits, and this then chooses among them.
    limits = [each.rows[0].params.get("max_p99_ms") for each in found]
    limit = asked.get("max_p99_ms") if asked.get("max_p99_ms") in limits else None
    wanted = [
        section
        for section in found
        if asked.get("scenario") in (None, section.scenario)
        and limit in (None, section.rows[0].params.get("max_p99_ms", limit))
        and asked.get("model") in (None, section.model)
        and asked.get("machine") in (None, section.rows[0].machine)
        and all(asked.get(key) in (None, section.rows[0].params.get(key)) for key in LENGTHS)
    ]
    if not wanted:
        raise _ambiguous(found)
    refuse_unusable_limits(wanted, asked)
    return wanted


def refuse_unusable_limits(found: Sequence[Section], options: Mapping[str, Any]) -> None:
    """Raises an `InputError` for a limit among the options whose figure no row has."""
    typed = [name for name in ranking.FIGURE_NAMES if options.get(name) is not None]
    if not typed:
        return
    present = {name for each in found for row in each.rows for name in ranking.figures_of(row)}
    if unusable := [name for name in typed if name not in present]:
        usable = [ranking.flag_of(name) for name in ranking.FIGURE_NAMES if name in present]
        models = listed(dict.fromkeys(each.model for each in found))
        cure = f"leave it out, or use {' or '.join(usable)}" if usable else "leave it out"
        raise InputError(
            f"{ranking.flag_of(unusable[0])} cannot be applied, since no row of {models} has a "
            f"figure for {ranking.FIGURE_NAMES[unusable[0]]}; {cure}"
        )


def one_model(found: Sequence[Section], asked: Mapping[str, Any]) -> Section:
    if len(wanted := matching(found, asked)) > 1:
        raise _ambiguous(wanted)
    return wanted[0]


def _ambiguous(found: Sequence[Section]) -> InputError:
    flags = ["--model"] if len({each.model for each in found}) > 1 else []
    kinds = {(each.model, each.scenario) for each in found}
    if len(kinds) > len({each.model for each in found}):
        flags.append("--scenario")
    flags += [
        f"--{key.replace('_', '-')}"
        for key in (*LENGTHS, "max_p99_ms")
        if len({str(value) for each in found if (value := each.rows[0].params.get(key))}) > 1
    ]
    if len({each.rows[0].machine for each in found}) > 1:
        flags.append("--machine")
    names = ", ".join(each.name for each in found)
    return InputError(f"the results are of {names}; name one with {listed(flags or ['--model'])}")
