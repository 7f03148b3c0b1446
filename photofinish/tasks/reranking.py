"""Reranking by a cross-encoder: a table of queries, passages and relevance, scored by MRR."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from photofinish.datasets import tables
from photofinish.datasets.columns import has_columns, read_columns
from photofinish.datasets.labels import BINARY, WHOLE_NUMBER
from photofinish.interfaces import Head, ModelRequest
from photofinish.quality.bootstrap import Tally
from photofinish.tasks._ranking import trec_measure
from photofinish.tasks._task import Reading, TaskData, TaskMetric, TaskType

RELEVANCE = (*tables.LABEL_COLUMNS, "relevance", "relevant", "score")


@dataclass(frozen=True)
class Relevance:
    """The answer to a query and a passage is a score, which is higher for a better passage."""

    def answer(self, item: Any, outputs: Any) -> float:
        return float(outputs[0][0][0])


def for_head(head: Head, request: ModelRequest) -> Relevance | None:
    scores = head.architecture.endswith("ForSequenceClassification") and len(head.labels) == 1
    return Relevance() if scores else None


def _rank(measure: str, scores: Sequence[Any], truths: Sequence[Any]) -> Tally:
    judgements: dict[str, dict[str, int]] = defaultdict(dict)
    run: dict[str, dict[str, float]] = defaultdict(dict)
    for index, (score, (query, relevance)) in enumerate(zip(scores, truths, strict=True)):
        judgements[str(query)][str(index)], run[str(query)][str(index)] = relevance, score
    return trec_measure(measure, judgements, run)


def read(reading: Reading) -> TaskData | None:
    """Reads grades of relevance. Other labels, or one passage a query, make it a regression."""
    data, unreadable = reading.data, list[str]()
    if data.kind not in ("table", "shards"):
        return None
    pair = tables.pair_in(table := data.table(train=False), data.text_column)
    label = {"label": [data.label_column] if data.label_column else RELEVANCE}
    is_query = pair and (data.text_column or pair[0].casefold() in tables.QUERY_COLUMNS)
    if not (pair and is_query and has_columns(table, label)):
        return None
    items, truths = list[tuple[str, str]](), list[tuple[int, int]]()
    groups: dict[str, list[int]] = defaultdict(list)
    columns = {"query": pair[:1], "text": pair[1:], **label}
    for _, row in read_columns(table, columns, {}, unreadable):
        given, query = str(row["label"]), str(row["query"])
        if (grade := _grade(reading.label_map.get(given, given))) is None:
            return None
        groups[query].append(len(items))
        items.append((query, str(row["text"])))
        truths.append((groups[query][0], grade))
    if len(groups) == len(items):
        return None
    return TaskData(items=items, truths=truths, groups=[*groups.values()], unreadable=unreadable)


def _grade(label: str) -> int | None:
    if number := re.fullmatch(WHOLE_NUMBER, label):
        return int(number[1])
    return next((grade for grade, words in enumerate(BINARY) if label.lower() in words), None)


TASK = TaskType(
    name="reranking",
    metrics=(
        TaskMetric(name="mrr", title="MRR", tally=functools.partial(_rank, "recip_rank")),
        TaskMetric(
            name="ndcg_at_10", title="nDCG@10", tally=functools.partial(_rank, "ndcg_cut.10")
        ),
    ),
    for_head=for_head,
    read=read,
    label_of=lambda pipeline, item, truth: truth[1],
)
