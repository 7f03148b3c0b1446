"""Token tagging, such as named entities: CoNLL files or tables of words, scored by entity F1."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from photofinish.datasets.columns import has_columns, nested, read_columns
from photofinish.datasets.free_shapes import Example
from photofinish.datasets.text_files import open_text, suffix_of
from photofinish.errors import InputError
from photofinish.interfaces import Head, ModelRequest
from photofinish.quality.bootstrap import Tally, ratio_of
from photofinish.tasks._task import Reading, TaskData, TaskMetric, TaskType
from photofinish.tasks._tokens import input_names, plain_tokenizer, token_arrays, token_shape

WORDS = {"tokens": ("tokens", "words")}
TAGS = ("ner_tags", "tags", "labels", "ner", "label")
PREFIXED = re.compile(r"([BIESLU])-(.+)", re.IGNORECASE)
CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
SAMPLED_LINES = 50
# Transformers marks the tokens that have no label in this way.
NO_LABEL = -100

Sentence = tuple[list[str], list[str]]
# A sentence of a CoNLL file has the first two cells before each tag, since either may be the word.
Columns = tuple[list[tuple[str, ...]], list[str]]


def spans(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Lists each entity's type, first word and end. As in conlleval, a stray `I-` opens one."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for index, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" else ("S", tag)
        if prefix in "IEL" and kind == open_type:
            found[-1] = (kind, found[-1][1], index + 1)
        elif tag != "O":
            found.append((kind, index, index + 1))
        open_type = kind if prefix in "BI" else None
    return found


@dataclass(frozen=True)
class Tagger:
    """An item is a text, or a list of words. Each word gets the tag of its first token.

    Some tokenizers keep the `space` before a word in its first token, so words of a list get one.
    """

    tokenizer: Any
    inputs: list[str]
    tags: list[str]
    space: str = ""

    def encode(self, item: Any) -> list[Example]:
        return [token_arrays(self.tokens(item), self.inputs)]

    def cuts(self, item: Any) -> bool:
        return bool(self.tokens(item).overflowing)

    def answer(self, item: Any, outputs: Any) -> list[dict[str, Any]]:
        """Lists the entities. Their offsets count characters of a text, and words of a list."""
        tokens, best = self.tokens(item), outputs[0][0].argmax(axis=-1)
        starts = self.word_starts(tokens)
        words = range(max(starts, default=-1) + 1)
        found = []
        for kind, start, end in spans(
            [self.tags[best[starts[w]]] if w in starts else "O" for w in words]
        ):
            if isinstance(item, str):
                start, end = tokens.word_to_chars(start)[0], tokens.word_to_chars(end - 1)[1]
            text = item[start:end] if isinstance(item, str) else " ".join(item[start:end])
            found.append({"label": kind, "text": text, "start": start, "end": end})
        return found

    def tokens(self, item: Any) -> Any:
        if isinstance(item, str):
            return self.tokenizer.encode(item)
        words = [*item[:1], *(self.space + word for word in item[1:])]
        return self.tokenizer.encode(words, is_pretokenized=True)

    def word_starts(self, tokens: Any) -> dict[int, int]:
        places = reversed(list(enumerate(tokens.word_ids)))
        return {word: place for place, word in places if word is not None}


def for_head(head: Head, request: ModelRequest) -> Tagger | None:
    if not (head.architecture.endswith("ForTokenClassification") and head.max_length):
        return None
    tokenizer = plain_tokenizer(head, head.max_length)
    tags = ["".join(_parts(tag, head.labels)) for tag in head.labels]
    return Tagger(
        tokenizer, input_names(head), tags, " " * ("ByteLevel" in str(tokenizer.pre_tokenizer))
    )


def entity_f1(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    """Micro-averages F1 over entities, which must match in their type and in both ends."""
    found = [{(e["label"], e["start"], e["end"]) for e in answer} for answer in answers]
    pairs = list(zip(found, (set(spans(tags)) for tags in truths), strict=True))
    return ratio_of([2 * len(a & b) for a, b in pairs], [len(a) + len(b) for a, b in pairs])


def token_labels(tagger: Tagger, words: Any, tags: Sequence[str]) -> np.ndarray:
    """Gives each word's first token the index of its tag, so that labels line up with outputs."""
    labels = np.full(len(tokens := tagger.tokens(words)), NO_LABEL)
    for word, place in tagger.word_starts(tokens).items():
        known = (each for each in (tags[word], f"I{tags[word][1:]}") if each in tagger.tags)
        labels[place] = next(map(tagger.tags.index, known), NO_LABEL)
    return labels


def read(reading: Reading) -> TaskData | None:
    data, unreadable, notes = reading.data, list[str](), list[str]()
    tags = _Tags(reading.pipeline.tags, reading.label_map)
    if _is_conll(reading, tags):
        sentences = _without_numbering(list(_conll_sentences(reading, tags)))
    elif data.kind in ("table", "shards") and has_columns(data.table(train=False), WORDS):
        sentences = list(_table_sentences(reading, tags, unreadable))
    else:
        return None
    if tags.met_numbers:
        notes.append("Numbered tags are taken in the model's order; --label-map changes that.")
    truths = [own for _, own in sentences] if any(own for _, own in sentences) else None
    items = [words for words, _ in sentences]
    return TaskData(items=items, truths=truths, notes=notes, unreadable=unreadable)


class _Tags:
    """Spells the data's tags as the model does."""

    def __init__(self, known: Sequence[str], label_map: Mapping[str, str]) -> None:
        self.met_numbers = False
        self._known = known
        self._types = {_split(tag)[1].casefold(): _split(tag)[1] for tag in [*known, "O"]}
        self._map = {label.casefold(): meaning for label, meaning in label_map.items()}

    def find(self, given: str) -> str | None:
        mapped = self._map.get(given.casefold(), given) or "O"
        if mapped.isdecimal() and int(mapped) < len(self._known):
            self.met_numbers |= given.casefold() not in self._map
            return self._known[int(mapped)]
        prefix, kind = _parts(mapped, self._known)
        found = self._types.get((self._map.get(kind.casefold(), kind) or "O").casefold())
        return found and (found if found == "O" else prefix + found)

    def spell(self, given: str, where: str) -> str:
        if self._known[0] == "LABEL_0":
            raise InputError(
                "the model calls its tags LABEL_0 and so on, which does not tell where an entity "
                "begins or ends; write their names, such as O and B-PER, in its config's id2label"
            )
        if found := self.find(given):
            return found
        kind = _split(given)[1][:40]
        raise InputError(
            f"{where}, has the tag {given[:40]!r}, and the model knows "
            f"{', '.join(list(self._types.values())[:12])}; name one of them with --label-map "
            f"{kind + '=TYPE'!r}, or count it as no entity with {kind + '='!r}"
        )


def _split(tag: str) -> tuple[str, str]:
    return (f"{found[1].upper()}-", found[2]) if (found := PREFIXED.fullmatch(tag)) else ("", tag)


def _parts(tag: str, known: Sequence[str]) -> tuple[str, str]:
    """Splits a tag into prefix and type. A missing prefix is `I-` if the model has an `O`."""
    prefix, kind = _split(tag)
    return prefix or ("I-" if "O" in known and kind != "O" else ""), kind


def _is_conll(reading: Reading, tags: _Tags) -> bool:
    """Tells CoNLL from plain texts by whether most of the first lines end with a tag."""
    data, suffix = reading.data, suffix_of(reading.data.path)
    if not data.path.is_file() or (data.kind != "other" and suffix not in (".txt", ".tsv")):
        return False
    with open_text(data.path, data.encoding) as file:
        lines = list(itertools.islice(filter(None, map(str.split, file)), SAMPLED_LINES))
    tagged = sum(len(cells) > 1 and _is_tag(cells[-1], tags) for cells in lines)
    return suffix in CONLL_SUFFIXES or 2 * tagged > len(lines)


def _is_tag(cell: str, tags: _Tags) -> bool:
    return bool(PREFIXED.fullmatch(cell) or (not cell.isdecimal() and tags.find(cell)))


def _conll_sentences(reading: Reading, tags: _Tags) -> Iterator[Columns]:
    """Reads a word and its tag from the ends of each line. A blank line ends a sentence."""
    path = reading.data.path
    words: list[tuple[str, ...]] = []
    own: list[str] = []
    with open_text(path, reading.data.encoding) as file:
        for number, line in enumerate(itertools.chain(file, [""]), 1):
            cells = line.split("\t") if "\t" in line.strip() else line.split()
            cells = [*filter(None, map(str.strip, cells))]
            if not cells or cells[0] == "-DOCSTART-":
                if words:
                    yield words, own
                words, own = [], []
            elif cells[0].startswith("#") and not words and not _is_tag(cells[-1], tags):
                continue
            elif len(cells) < 2:
                raise InputError(
                    f"{path}, line {number}, has no tag; write a word and its tag on each line, "
                    "with a space between them"
                )
            else:
                words.append(tuple(cells[:-1][:2]))
                own.append(tags.spell(cells[-1], f"{path}, line {number}"))


def _without_numbering(sentences: list[Columns]) -> list[Sentence]:
    """Takes the words from the second column if the first only counts them, from 0 or 1."""
    is_numbered = any(
        all(
            len(cells) > 1 and cells[0] == str(number)
            for words, _ in sentences
            for number, cells in enumerate(words, start)
        )
        for start in (0, 1)
    )
    return [([cells[is_numbered] for cells in words], own) for words, own in sentences]


def _table_sentences(reading: Reading, tags: _Tags, unreadable: list[str]) -> Iterator[Sentence]:
    table, asked = reading.data.table(train=False), reading.data.label_column
    columns = {"tags": [asked] if asked else TAGS}
    required = {**WORDS, **columns} if asked or has_columns(table, columns) else WORDS
    for where, row in read_columns(table, required, {}, unreadable):
        words, own = (nested(row.get(key, []), where) for key in ("tokens", "tags"))
        words, own = (each.split() if isinstance(each, str) else each for each in (words, own))
        are_lists = isinstance(words, list) and isinstance(own, list)
        if not are_lists or ("tags" in row and len(words) != len(own)):
            raise InputError(f"{where}, needs a list of tokens, and a list of as many tags")
        yield list(map(str, words)), [tags.spell(str(tag), where) for tag in own]


TASK = TaskType(
    name="tagging",
    metrics=(TaskMetric(name="entity_f1", title="entity F1", tally=entity_f1),),
    for_head=for_head,
    read=read,
    free_shape=token_shape,
    helpers=(token_arrays, spans),
    label_of=token_labels,
)
