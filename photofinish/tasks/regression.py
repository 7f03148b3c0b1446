"""Regression: any model whose output has the shape of its labels, scored by R² and RMSE."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from photofinish.datasets.tables import LABEL_COLUMNS
from photofinish.errors import InputError
from photofinish.interfaces import Head, ModelRequest
from photofinish.measure.outputs import Output
from photofinish.quality.bootstrap import Tally
from photofinish.tasks._labelled_texts import labelled_texts, text_columns
from photofinish.tasks._task import Reading, TaskData, TaskMetric, TaskType

VALUES = (*LABEL_COLUMNS, "score", "similarity", "similarity_score", "rating", "y")
TOTALS = ("total", "grand total", "sum")


@dataclass(frozen=True)
class Values:
    """The answer is the model's first output, as a plain number if it is a single one."""

    def answer(self, item: Any, outputs: Any) -> Any:
        values = outputs[0][0]
        return values.item() if values.size == 1 else values


def for_head(head: Head, request: ModelRequest) -> Values | None:
    regresses = len(head.labels) == 1 or head.problem_type == "regression"
    return Values() if regresses and head.architecture.endswith("Classification") else None


def for_targets(targets: np.ndarray, output: Output) -> Values | None:
    fits = np.squeeze(targets[0]).shape == tuple(size for size in output.shape[1:] if size != 1)
    return Values() if fits and np.ptp(targets.astype(float), axis=0).any() else None


def _errors(answers: Sequence[Any], truths: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's mean squared error, and its true values."""
    found, right = (np.array(each, float).reshape(len(each), -1) for each in (answers, truths))
    return np.square(found - right).mean(axis=1), right


def r2(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    """Computes variance-weighted R² as scikit-learn does, but without its slow input checks."""
    errors, right = _errors(answers, truths)
    return Tally(
        len(errors), lambda at: 1 - errors[at].mean() / right[at].var(axis=0).mean(), reads=[errors]
    )


def rmse(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    errors, _ = _errors(answers, truths)
    return Tally(len(errors), lambda drawn: np.sqrt(errors[drawn].mean()), reads=[errors])


def read(reading: Reading) -> TaskData | None:
    # That module imports PyTorch, which only the worker that reads the data has.
    from photofinish.datasets.number_tables import decimal_mark, parse_number

    data, unreadable = reading.data, list[str]()
    label = {"label": [data.label_column] if data.label_column else VALUES}
    if not (texts := text_columns(data, label)):
        return None
    rows = list(labelled_texts(data, {**texts, **label}, {}, unreadable))
    # A spreadsheet's total would pass for a label, and its size would hide any change in R².
    if rows and str(rows[-1][2]["text"]).lower().rstrip(":") in TOTALS:
        unreadable.append(f"{rows.pop()[0]}: it is a total")
    cells = [reading.label_map.get(str(row["label"]), row["label"]) for *_, row in rows]
    mark, truths = decimal_mark(each for each in cells if isinstance(each, str)), []
    for (where, *_), cell in zip(rows, cells, strict=True):
        try:
            values = np.array(cell if isinstance(cell, list) else parse_number(cell, mark), float)
            truths.append(np.asarray_chkfinite(values))
        except (ValueError, TypeError):
            raise InputError(
                f"{where}, has the label {str(cell)[:30]!r}, and the model gives a number; write "
                "it as in 3.5, or give its value with --label-map"
            ) from None
    return TaskData(items=[item for _, item, _ in rows], truths=truths, unreadable=unreadable)


TASK = TaskType(
    name="regression",
    metrics=(
        TaskMetric(name="r2", title="R²", tally=r2, of_a_constant=0),
        TaskMetric(name="rmse", title="RMSE", tally=rmse, higher_is_better=False, relative=True),
    ),
    for_head=for_head,
    for_targets=for_targets,
    read=read,
)
