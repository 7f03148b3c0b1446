"""Extractive question answering: SQuAD's JSON or a table, scored by answer F1 and exact match."""

import json
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from photofinish.datasets.columns import has_columns, nested, read_columns
from photofinish.datasets.free_shapes import Example
from photofinish.datasets.text_files import open_text, suffix_of
from photofinish.errors import InputError
from photofinish.interfaces import Head, ModelRequest
from photofinish.quality.bootstrap import Tally, mean_of
from photofinish.tasks._task import Reading, TaskData, TaskMetric, TaskType
from photofinish.tasks._tokens import input_names, plain_tokenizer, token_arrays, token_shape

# These are the settings of Transformers' own examples. Windows overlap by a third.
WINDOW_TOKENS, MAX_ANSWER_TOKENS = 384, 30
COLUMNS = {"question": ("question",), "context": ("context", "paragraph", "passage", "text")}
ANSWERS = ("answers", "answer", "answer_text", "label")

Question = tuple[str, str, list[str] | None]


@dataclass(frozen=True)
class Answerer:
    """An item is a question and its context, as a pair or a dictionary.

    A long context is read in overlapping windows, and the best span of any window is the answer.
    """

    tokenizer: Any
    inputs: list[str]
    max_answer_tokens: int

    def encode(self, item: Any) -> list[Example]:
        return [token_arrays(window, self.inputs) for window in self.windows(item)]

    def answer(self, item: Any, outputs: Any) -> dict[str, Any]:
        best, start, end = -np.inf, 0, 0
        for window, (starts, ends, *_) in zip(self.windows(item), outputs, strict=True):
            places = np.flatnonzero([part == 1 for part in window.sequence_ids])
            lengths = places[None] - places[:, None]
            allowed = (lengths >= 0) & (lengths < self.max_answer_tokens)
            scores = np.where(allowed, starts[places, None] + ends[places], -np.inf)
            if scores.max(initial=-np.inf) > best:
                first, last = places[list(np.unravel_index(scores.argmax(), scores.shape))]
                best, start, end = scores.max(), window.offsets[first][0], window.offsets[last][1]
        return {"answer": self.parts(item)[1][start:end], "start": start, "end": end}

    def parts(self, item: Any) -> tuple[str, str]:
        if isinstance(item, str):
            return "", item
        return (item["question"], item["context"]) if hasattr(item, "keys") else tuple(item)

    def windows(self, item: Any) -> list[Any]:
        question, context = self.parts(item)
        # The tokenizer panics if the question leaves no room for a window beyond the overlap.
        room = self.tokenizer.truncation["max_length"] // 2
        if len(question) > room:
            offsets = self.tokenizer.encode("", question, add_special_tokens=False).offsets
            question = question[: offsets[:room][-1][1]] if offsets else ""
        first = self.tokenizer.encode(question.strip(), context)
        return [first, *first.overflowing]


def for_head(head: Head, request: ModelRequest) -> Answerer | None:
    if not (head.architecture.endswith("ForQuestionAnswering") and head.max_length):
        return None
    length = head.max_length if request.input_shape else min(head.max_length, WINDOW_TOKENS)
    tokenizer = plain_tokenizer(head, length, stride=length // 3, strategy="only_second")
    return Answerer(tokenizer, input_names(head), MAX_ANSWER_TOKENS)


def _words(text: str) -> list[str]:
    """Normalizes as SQuAD's script does. Libraries that have its metrics import PyTorch."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _overlap_f1(found: list[str], right: list[str]) -> float:
    shared = (Counter(found) & Counter(right)).total()
    return 2 * shared / (len(found) + len(right)) if found or right else 1.0


def answer_f1(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    pairs = zip((_words(each["answer"]) for each in answers), truths, strict=True)
    return mean_of([max(_overlap_f1(found, _words(t)) for t in right) for found, right in pairs])


def exact_match(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    pairs = zip((_words(each["answer"]) for each in answers), truths, strict=True)
    return mean_of([found in map(_words, right) for found, right in pairs])


def read(reading: Reading) -> TaskData | None:
    data, unreadable = reading.data, list[str]()
    if data.kind not in ("table", "shards"):
        return None
    if (articles := _squad_articles(reading)) is not None:
        questions = list(_squad_questions(articles, str(data.path)))
    elif has_columns(table := data.table(train=False), COLUMNS):
        answers = {"answers": [data.label_column] if data.label_column else ANSWERS}
        required = {**COLUMNS, **answers} if data.label_column else COLUMNS
        questions = [
            (str(row["question"]), str(row["context"]), _texts(nested(row.get("answers"), at)))
            for at, row in read_columns(table, required, answers, unreadable)
        ]
    else:
        return None
    answered, notes = [each for each in questions if each[2]], []
    if 0 < len(answered) < len(questions):
        notes.append(
            f"{len(questions) - len(answered)} question(s) have no answer, and are left out."
        )
    return TaskData(
        items=[each[:2] for each in answered or questions],
        truths=[each[2] for each in answered] or None,
        notes=notes,
        unreadable=unreadable,
    )


def _squad_articles(reading: Reading) -> list[Any] | None:
    """Returns the articles of a file in SQuAD's layout. Any other file is tried as a table."""
    if suffix_of(reading.data.path) != ".json":
        return None
    with open_text(reading.data.path, reading.data.encoding) as file:
        text = file.read()
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match document.get("data") if isinstance(document, dict) else document:
        case [{"paragraphs": _}, *_] as articles:
            return list(articles)
    return None


def _squad_questions(articles: list[Any], name: str) -> Iterator[Question]:
    for number, article in enumerate(articles, 1):
        try:
            for paragraph in article["paragraphs"]:
                for each in paragraph["qas"]:
                    question, context = each["question"].strip(), "".join(paragraph["context"])
                    yield question, context, _texts(each.get("answers"))
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{name}, article {number}, is not in SQuAD's layout ({error}); give it "
                "`paragraphs`, each with a `context` and `qas`, and each of those a `question`"
            ) from error


def _texts(answers: Any) -> list[str] | None:
    """Lists the right answers, from SQuAD's form, that of the Hub's datasets, or plain text."""
    if isinstance(answers, dict):
        answers = answers.get("text")
    listed = answers if isinstance(answers, list) else [answers]
    texts = (each.get("text") if isinstance(each, dict) else each for each in listed)
    return [str(each) for each in texts if each not in (None, "")] or None


TASK = TaskType(
    name="question answering",
    metrics=(
        TaskMetric(name="answer_f1", title="answer F1", tally=answer_f1),
        TaskMetric(name="exact_match", title="exact match", tally=exact_match),
    ),
    for_head=for_head,
    read=read,
    free_shape=token_shape,
    helpers=(token_arrays,),
    outputs_read=2,
)
