"""Embeddings for search: a folder in BEIR's layout, scored by nDCG@10 and MRR."""

import functools
import heapq
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from photofinish.datasets.columns import has_columns, read_columns
from photofinish.datasets.folder_files import children
from photofinish.datasets.records import Table, is_table
from photofinish.datasets.splits import preferred_splits
from photofinish.errors import InputError
from photofinish.interfaces import Head, ModelRequest
from photofinish.quality.bootstrap import Tally
from photofinish.tasks._ranking import trec_measure
from photofinish.tasks._task import Reading, TaskData, TaskMetric, TaskType

DEPTH = 10
TEXTS = {"id": ("_id", "id"), "text": ("text",)}
JUDGEMENTS = {
    "query": ("query-id", "query_id", "qid"),
    "document": ("corpus-id", "corpus_id", "doc_id", "docid"),
    "score": ("score", "relevance", "rel"),
}


@dataclass(frozen=True)
class Embedding:
    """The answer to a text is its vector."""

    def answer(self, item: Any, outputs: Any) -> np.ndarray:
        return outputs[0][0]


def for_head(head: Head, request: ModelRequest) -> Embedding | None:
    return Embedding() if head.architecture == "SentenceTransformer" else None


def _search(measure: str, vectors: Sequence[Any], truths: Sequence[Any]) -> Tally:
    """Ranks all documents for each query by cosine similarity, and judges the first ten."""
    unit = np.array(vectors)
    unit = unit / np.linalg.norm(unit, axis=1, keepdims=True).clip(min=1e-12)
    places = [place for place, truth in enumerate(truths) if "document" in truth]
    documents, run, judgements = unit[places], {}, {}
    for vector, truth in zip(unit, truths, strict=True):
        if "query" in truth:
            scores = documents @ vector
            best = np.argpartition(-scores, min(DEPTH, len(scores)) - 1)[:DEPTH]
            run[truth["query"]] = {truths[places[i]]["document"]: float(scores[i]) for i in best}
            judgements[truth["query"]] = truth["relevant"]
    return trec_measure(measure, judgements, run)


def read(reading: Reading) -> TaskData | None:
    """Reads the judged queries, and the documents that are relevant to them.

    If only a sample is scored, few other documents are kept, so that they do not crowd the
    queries out of it.
    """
    root, unreadable = reading.data.path, list[str]()
    if not root.is_dir() or not (corpus := _file_named(root, "corpus")):
        return None
    queries_file, judgements_file = _file_named(root, "queries"), _judgements_file(root)
    if not (queries_file and judgements_file):
        raise InputError(
            f"{root} has a corpus, so it needs queries.jsonl and qrels/test.tsv too, as in BEIR"
        )
    tables = (
        Table(each, reading.data.encoding) for each in (judgements_file, queries_file, corpus)
    )
    judged = _judgements(next(tables), unreadable)
    queries = {key: text for key, text in _texts(next(tables), unreadable) if key in judged}
    needed = _needed({query: judged[query] for query in queries}, reading.max_items)
    relevant = {document for each in needed.values() for document in each}
    documents: dict[str, str] = {}
    others: list[tuple[float, str, str]] = []
    keys, total = random.Random(0), 0
    for key, text in _texts(next(tables), unreadable):
        total += 1
        if key in relevant:
            documents[key] = text
        elif reading.max_items and len(others) >= max(len(queries), reading.max_items):
            heapq.heappushpop(others, (keys.random(), key, text))
        else:
            heapq.heappush(others, (keys.random(), key, text))
    if reading.max_items and len(queries) + len(documents) + len(others) > reading.max_items:
        others = heapq.nlargest(max(len(queries), DEPTH), others)
    documents |= {key: text for _, key, text in others}
    places = {key: len(queries) + index for index, key in enumerate(documents)}
    truths: list[Any] = [
        {"query": query, "relevant": {d: s for d, s in judged[query].items() if d in places}}
        for query in queries
    ]
    groups = [
        [index, *own]
        for index, query in enumerate(queries)
        if (own := [places[key] for key in needed[query] if key in places])
    ]
    if not groups:
        raise InputError(f"{judgements_file} names no query and document of {root}; check its ids")
    notes = [f"{len(groups)} queries search {total:,} documents."]
    if reading.max_items and len(queries) + total > reading.max_items:
        notes.append("A sample has fewer documents, so it scores higher; see --examples.")
    if lost := len(judged) - len(groups):
        notes.append(f"{lost} judged queries lack their text or their documents, and are left out.")
    return TaskData(
        items=[*queries.values(), *documents.values()],
        truths=[*truths, *({"document": key} for key in documents)],
        groups=[*groups, *([places[key]] for _, key, _ in others)],
        notes=notes,
        unreadable=unreadable,
    )


def _needed(judged: dict[str, dict[str, int]], max_items: int | None) -> dict[str, list[str]]:
    """Lists the documents that are scored with each query.

    In a sample they are its ten best, since a query with hundreds would leave room for no other.
    """
    count = len(judged) + len({document for each in judged.values() for document in each})
    most = DEPTH if max_items and count > max_items else count
    return {query: heapq.nlargest(most, own, key=own.__getitem__) for query, own in judged.items()}


def _file_named(folder: Path, stem: str) -> Path | None:
    files = (each for each in children(folder) if each.is_file() and is_table(each))
    return next((each for each in files if each.name.lower().partition(".")[0] == stem), None)


def _judgements_file(root: Path) -> Path | None:
    folder = next((e for e in children(root) if e.is_dir() and e.name.lower() == "qrels"), None)
    if folder is None:
        return _file_named(root, "qrels")
    stems = [each.name.lower().partition(".")[0] for each in children(folder)]
    # BEIR reports its figures on the test split.
    best = sorted(preferred_splits(stems, train=False), key=lambda stem: stem != "test")
    return next(filter(None, (_file_named(folder, stem) for stem in [*best, *stems])), None)


def _judgements(table: Table, unreadable: list[str]) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = defaultdict(dict)
    for where, row in read_columns(table, JUDGEMENTS, {}, unreadable):
        try:
            score = round(float(row["score"]))
        except (ValueError, TypeError, OverflowError):
            raise InputError(
                f"{where}, has the score {str(row['score'])[:30]!r}; write a whole number, with 0 "
                "for a document that is not relevant"
            ) from None
        if score > 0:
            found[str(row["query"])][str(row["document"])] = score
    return found


def _texts(table: Table, unreadable: list[str]) -> Iterator[tuple[str, str]]:
    # A document may be a title alone.
    required = {"id": TEXTS["id"]} if has_columns(table, TEXTS) else TEXTS
    for where, row in read_columns(table, required, {**TEXTS, "title": ("title",)}, unreadable):
        if text := f"{row.get('title', '')} {row['text']}".strip():
            yield str(row["id"]), text
        else:
            unreadable.append(f"{where}: it has no text")


TASK = TaskType(
    name="retrieval",
    metrics=(
        TaskMetric(
            name="ndcg_at_10", title="nDCG@10", tally=functools.partial(_search, "ndcg_cut.10")
        ),
        TaskMetric(name="mrr", title="MRR", tally=functools.partial(_search, "recip_rank")),
    ),
    for_head=for_head,
    read=read,
)
