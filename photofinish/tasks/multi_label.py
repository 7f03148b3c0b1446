"""Classification with any number of labels for an example, scored by macro and micro F1."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from photofinish.datasets.columns import nested
from photofinish.datasets.labels import BINARY, class_indices
from photofinish.datasets.tables import LABEL_COLUMNS
from photofinish.errors import InputError
from photofinish.interfaces import Head, ModelRequest
from photofinish.measure.outputs import Output
from photofinish.quality.bootstrap import Tally, ratio_of
from photofinish.quality.classes import could_be_probabilities
from photofinish.tasks._labelled_texts import labelled_texts, text_columns
from photofinish.tasks._task import Reading, TaskData, TaskMetric, TaskType

MARKS = {"": 0, "0": 0, "0.0": 0, "1": 1, "1.0": 1}
MARKS |= {word: mark for mark, words in enumerate(BINARY) for word in words}


@dataclass(frozen=True)
class Labels:
    """The answer maps each label to whether it applies, which it does at a probability over 0.5.

    The `threshold` is therefore 0 for logits.
    """

    names: list[str]
    threshold: float

    def answer(self, item: Any, outputs: Any) -> dict[str, bool]:
        return dict(zip(self.names, (outputs[0][0] > self.threshold).tolist(), strict=True))


def for_head(head: Head, request: ModelRequest) -> Labels | None:
    several = head.problem_type == "multi_label_classification" and len(head.labels) > 1
    return Labels(list(head.labels), threshold=0.0) if several else None


def for_targets(targets: np.ndarray, output: Output) -> Labels | None:
    fits = targets.ndim == 2 and targets.shape[1:] == output.shape[1:] != (1,)
    if not (fits and np.isin(targets, (0, 1)).all() and targets.any()):
        return None
    names = list(map(str, range(targets.shape[1])))
    return Labels(names, threshold=0.5 if could_be_probabilities(output) else 0.0)


def _counts(answers: Sequence[Any], truths: Sequence[Any]) -> tuple[np.ndarray, ...]:
    """Returns F1's numerator and denominator for each example and label, and the true labels."""
    found = np.array([list(answer.values()) for answer in answers], float)
    right = np.array(truths, float)
    return 2 * found * right, found + right, right


def macro_f1(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    """Averages F1 over the labels that occur in the data."""
    above, below, right = _counts(answers, truths)

    def of(drawn: np.ndarray) -> float:
        present = right[drawn].any(axis=0)
        return np.mean(above[drawn].sum(axis=0)[present] / below[drawn].sum(axis=0)[present])

    return Tally(len(right), of, reads=[below])


def micro_f1(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    above, below, _ = _counts(answers, truths)
    return ratio_of(above.sum(axis=1), below.sum(axis=1))


def read(reading: Reading) -> TaskData | None:
    """Reads a column that lists each text's labels, or else a column of 0 and 1 for each label."""
    data, names, unreadable = reading.data, reading.pipeline.names, list[str]()
    listed = {"labels": [data.label_column] if data.label_column else LABEL_COLUMNS}
    marked = {f"label {name}": [name] for name in names}
    if texts := text_columns(data, listed):
        rows = list(labelled_texts(data, texts, listed, unreadable))
        truths = [_from_list(row["labels"], where, reading) for where, _, row in rows]
    elif texts := text_columns(data, marked):
        rows = list(labelled_texts(data, texts, marked, unreadable))
        truths = [np.array([_mark(row[key], where) for key in marked]) for where, _, row in rows]
    else:
        return None
    return TaskData(items=[item for _, item, _ in rows], truths=truths, unreadable=unreadable)


def _from_list(cell: Any, where: str, reading: Reading) -> np.ndarray:
    names, cell = reading.pipeline.names, nested(cell, where)
    given = cell if isinstance(cell, list) else re.split("[,;|]", str(cell))
    labels = [label for each in given if (label := str(each).strip())]
    marks = [MARKS.get(label.lower()) for label in labels]
    # With two labels, [0, 1] could be marks or indices. It is read as marks.
    if len(labels) == len(names) and None not in marks:
        return np.array(marks)
    indices = class_indices(labels, [[name] for name in names], where, reading.label_map)
    return np.array([int(index in indices) for index in range(len(names))])


def _mark(cell: Any, where: str) -> int:
    if (mark := MARKS.get(str(cell).lower())) is None:
        raise InputError(f"{where}, has {str(cell)[:30]!r} for a label; write 1 or 0")
    return mark


TASK = TaskType(
    name="multi-label classification",
    metrics=(
        TaskMetric(name="f1", title="F1", tally=macro_f1),
        TaskMetric(name="micro_f1", title="micro F1", tally=micro_f1),
    ),
    for_head=for_head,
    for_targets=for_targets,
    read=read,
)
