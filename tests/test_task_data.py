"""Test each task's metrics against known values, and its reader on files as people save them."""

import contextlib
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tokenizers import ByteLevelBPETokenizer
from transformers import Wav2Vec2FeatureExtractor

from photofinish import InputError
from photofinish.datasets.data_spec import spec_of
from photofinish.datasets.records import Table
from photofinish.datasets.tables import pair_in
from photofinish.interfaces import Head
from photofinish.quality.check import judge_answers
from photofinish.request import Request
from photofinish.tasks import (
    _processors,
    detection,
    multi_label,
    question_answering,
    regression,
    reranking,
    retrieval,
    tagging,
    transcription,
)
from photofinish.tasks._task import Reading

pytestmark = pytest.mark.quick
PIPELINE = SimpleNamespace(
    tags=["O", "B-PER", "I-PER", "B-LOC"], labels=["N/A", "cat", "dog"], names=["x", "y", "z"]
)


def read(task, path, label_map=None, max_items=None, pipeline=PIPELINE, **options):
    data = spec_of(str(path), Request(models=(), **options))
    reading = Reading(data=data, pipeline=pipeline, label_map=label_map or {}, max_items=max_items)
    return task.TASK.read(reading)


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def values(task, answers, truths):
    return [each.tally(answers, truths).value() for each in task.TASK.metrics]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-PER I-PER O B-LOC", [("PER", 0, 2), ("LOC", 3, 4)]),
        ("I-PER I-PER I-LOC B-LOC", [("PER", 0, 2), ("LOC", 2, 3), ("LOC", 3, 4)]),
        ("S-PER B-PER E-PER E-PER", [("PER", 0, 1), ("PER", 1, 3), ("PER", 3, 4)]),
        ("NOUN NOUN O", [("NOUN", 0, 1), ("NOUN", 1, 2)]),
    ],
)
def test_tags_form_the_entities_that_conlleval_finds(tags, expected):
    assert tagging.spans(tags.split()) == expected


def test_an_entity_counts_only_with_its_type_and_both_ends():
    found = [{"label": "PER", "start": 0, "end": 1}, {"label": "LOC", "start": 3, "end": 4}]
    truths = [["B-PER", "I-PER", "O", "B-LOC"], ["B-PER"]]
    # One of two found entities is right, and there are three: 2 × 1/2 × 1/3 ÷ (1/2 + 1/3).
    assert values(tagging, [found, []], truths) == pytest.approx([0.4])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "Ada B-PER\nKing I-PER\n\n# O\nParis B-LOC"),
        (
            "a.txt",
            "\ufeff-DOCSTART- -X- O\r\n\r\nAda NNP B-PER\r\nKing NNP I-PER\r\n\r\n\r\n"
            "# . O\r\nParis NNP B-LOC\r\n",
        ),
        ("a.TSV", "# id = 1\nAda\tb-per\nKing\ti-per\n\t\n#\to\nParis\tB-Loc\n\n"),
        ("a.iob", "1\tAda\tB-PER\n2\tKing\tI-PER\n\n1\t#\tO\n2\tParis\tB-LOC\n"),
        (
            "a.jsonl",
            '{"tokens": ["Ada", "King"], "ner_tags": [1, 2]}\n'
            '{"Tokens": ["#", "Paris"], "ner_tags": [0, 3]}',
        ),
        ("a.csv", "Title\nwords;tags\n['Ada', 'King'];B-PER I-PER\n;\n# Paris;O B-LOC\n"),
    ],
)
def test_tagged_sentences_read_the_same_in_every_form(tmp_path, name, text):
    found = read(tagging, written(tmp_path / name, text))
    assert found.items == [["Ada", "King"], ["#", "Paris"]]
    assert found.truths == [["B-PER", "I-PER"], ["O", "B-LOC"]]


def test_a_tag_that_the_model_lacks_is_refused_until_it_is_mapped(tmp_path):
    file = written(tmp_path / "a.conll", "Ada B-PERSON\nMay B-DATE\n")
    with pytest.raises(InputError, match=r"a\.conll, line 1, has the tag 'B-PERSON'.*--label-map"):
        read(tagging, file)
    assert read(tagging, file, {"PERSON": "PER", "DATE": ""}).truths == [["B-PER", "O"]]
    assert read(tagging, written(tmp_path / "plain.txt", "text\nAda is in Paris\n")) is None


def test_a_word_between_tabs_keeps_its_spaces_and_a_number_is_a_word(tmp_path):
    found = read(tagging, written(tmp_path / "a.conll", "1\tCD\tO\nNew York\tNNP\tB-LOC\n"))
    assert found.items == [["1", "New York"]]


def tagger_for(tags):
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["Ada King is in Paris"] * 3, show_progress=False)
    tokenizer = SimpleNamespace(backend_tokenizer=backend, model_input_names=["input_ids"])
    head = Head(
        architecture="XForTokenClassification", labels=tags, tokenizer=tokenizer, max_length=16
    )
    return tagging.for_head(head, None)


def test_words_get_the_tokens_of_their_text_and_bare_types_join():
    tagger = tagger_for(["O", "PER"])
    assert tagger.tokens(["Ada", "King", "is"]).tokens == ["Ada", "ĠKing", "Ġis"]
    (entity,) = tagger.answer("Ada King is", [[np.eye(2)[[1, 1, 0]]]])
    assert entity == {"label": "PER", "text": "Ada King", "start": 0, "end": 8}
    assert tagging.token_labels(tagger, ["Ada", "is"], ["B-PER", "O"]).tolist() == [1, 0]


def test_tags_without_names_are_refused(tmp_path):
    file = written(tmp_path / "a.jsonl", '{"tokens": ["Ada"], "ner_tags": [1]}')
    with pytest.raises(InputError, match="id2label"):
        read(tagging, file, pipeline=tagger_for(["LABEL_0", "LABEL_1"]))


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (tagging, "tokens\n['Ada' 'King']\n"),
        (question_answering, "question;context;answers\nq;c;{'text': array(['c'])}\n"),
    ],
)
def test_an_array_as_numpy_prints_it_is_refused(tmp_path, task, text):
    with pytest.raises(InputError, match=r"row 2, holds an array .* JSONL or Parquet"):
        read(task, written(tmp_path / "a.csv", text))


def test_answers_are_normalized_as_squad_does():
    answers = [{"answer": "The Denver Broncos!"}, {"answer": "in 1999"}, {"answer": ""}]
    truths = [["Panthers", "denver  broncos"], ["1999"], ["none"]]
    assert values(question_answering, answers, truths) == pytest.approx([(1 + 2 / 3) / 3, 1 / 3])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.json",
            '{"data": [{"paragraphs": [{"context": "c d", "qas": ['
            '{"question": "q", "answers": [{"text": "d"}]}, {"question": "r", "answers": []}]}]}]}',
        ),
        (
            "a.jsonl",
            '{"question": "q", "context": "c d", "answers": {"text": ["d"], "answer_start": [2]}}',
        ),
        ("a.csv", "Question;Context;Answer\r\nq;c d;d\r\n"),
    ],
)
def test_questions_read_the_same_in_every_form(tmp_path, name, text):
    found = read(question_answering, written(tmp_path / name, text))
    assert (found.items, found.truths) == ([("q", "c d")], [["d"]])


def test_a_search_is_scored_by_where_the_relevant_document_ranks():
    truths = [{"query": "q", "relevant": {"b": 1}}, *({"document": key} for key in "abc")]
    vectors = [[1, 0], [9, 0], [1, 1], [0, 1]]
    assert values(retrieval, vectors, truths) == pytest.approx([1 / np.log2(3), 1 / 2])


def test_a_sample_of_a_large_corpus_keeps_each_querys_documents(tmp_path):
    corpus = (json.dumps({"_id": i, "title": "T", "text": f"d{i}"}) for i in range(1000))
    written(tmp_path / "Corpus.jsonl", "\n".join(corpus))
    written(tmp_path / "queries.jsonl", '{"_id": "q", "text": "why"}\n{"_id": "r", "text": "no"}')
    written(tmp_path / "qrels/train.tsv", "query-id\tcorpus-id\tscore\nr\t1\t1\n")
    qrels = written(tmp_path / "qrels/test.tsv", "query-id,corpus-id,score\nq,700,2\nq,3,0\n")
    found = read(retrieval, tmp_path, max_items=64)
    assert [found.items[index] for index in found.groups[0]] == ["why", "T d700"]
    assert len(found.items) < 64
    assert len(read(retrieval, tmp_path).items) == 1001
    written(qrels, "query-id\tcorpus-id\tscore\nq\t700\thigh\n")
    with pytest.raises(InputError, match=r"test\.tsv, row 2, has the score 'high'; write a whole"):
        read(retrieval, tmp_path)


def test_queries_with_many_relevant_documents_leave_room_for_each_other(tmp_path):
    corpus = (json.dumps({"_id": i, "title": f"T{i}", "text": ""}) for i in range(200))
    written(tmp_path / "corpus.jsonl", "\n".join(corpus))
    written(tmp_path / "queries.jsonl", '{"_id": 0, "text": "why"}\n{"_id": 1, "text": "no"}')
    judged = "".join(f"{i % 2},{i},{1 + (i >= 180)}\n" for i in range(200))
    written(tmp_path / "qrels/test.tsv", f"query-id,corpus-id,score\n{judged}")
    found = read(retrieval, tmp_path, max_items=64)
    best = [f"T{i}" for i in range(180, 200, 2)]
    assert [found.items[index] for index in found.groups[0]] == ["why", *best]
    assert list(map(len, read(retrieval, tmp_path).groups)) == [101, 101]


def test_a_query_among_other_columns_is_no_part_of_a_classifiers_text(tmp_path):
    def pair(header):
        return pair_in(Table(written(tmp_path / "a.csv", header), None), None, classifies=True)

    assert pair("text,date,user,sentiment,query\n") is None
    assert pair("question,sentence,label,idx\n") == ("question", "sentence")


def test_passages_are_grouped_by_their_query_wherever_they_stand(tmp_path):
    text = "Question|Passage|Relevant\nq|a|no\nr|b|TRUE\nq|c|1.0\nr|d|0\n"
    found = read(reranking, written(tmp_path / "a.csv", text))
    assert found.groups == [[0, 2], [1, 3]]
    assert values(reranking, [0.9, 0.9, 0.1, 0.1], found.truths)[0] == 0.75
    assert (
        read(reranking, written(tmp_path / "b.csv", "query,text,score\nq,a,0.5\nq,b,1\n")) is None
    )


@pytest.mark.parametrize(
    "text",
    [
        "text,labels\na,x|Z\nb,\n",
        'text,label\na,"[0, 2]"\nb,[]\n',
        "text;x;y;z\na;1;0;TRUE\nb;0;0;0\n",
    ],
)
def test_several_labels_read_the_same_in_every_form(tmp_path, text):
    found = read(multi_label, written(tmp_path / "a.csv", text))
    assert np.array(found.truths).tolist() == [[1, 0, 1], [0, 0, 0]]


def test_a_total_under_the_values_is_no_example(tmp_path):
    found = read(regression, written(tmp_path / "a.csv", "text;score\na;1,5\nb;2\nTotal;3,5\n"))
    assert (found.items, found.truths) == (["a", "b"], [1.5, 2])
    assert found.unreadable == [f"{tmp_path}/a.csv, row 4: it is a total"]


@pytest.mark.parametrize("seed", range(3))
def test_map_is_that_of_pycocotools_also_when_images_are_drawn_twice(seed):
    generator = np.random.default_rng(seed)

    def boxes(count):
        corners = generator.uniform(0, 60, (count, 2))
        return np.hstack([corners, corners + generator.uniform(20, 60, (count, 2))])

    truths, answers = [], []
    for count in generator.integers(0, 6, 8):
        right, labels = boxes(count), generator.integers(3, size=count + 2).tolist()
        pairs = zip(right.tolist(), labels, strict=False)
        truths.append([{"box": b, "label": c, "crowd": generator.random() < 0.1} for b, c in pairs])
        near = np.vstack([right + generator.normal(0, 2, right.shape), boxes(2)])
        pairs = zip(near.tolist(), labels, strict=True)
        answers.append([{"box": b, "label": c, "score": generator.random()} for b, c in pairs])

    def coco_map(drawn):
        def annotations(images):
            for index, box in ((i, box) for i, image in enumerate(drawn) for box in images[image]):
                left, top, right, bottom = box["box"]
                bbox, more = [left, top, right - left, bottom - top], {"score": box.get("score")}
                yield more | {
                    "image_id": index,
                    "category_id": box["label"],
                    "bbox": bbox,
                    "area": 1,
                    "iscrowd": box.get("crowd"),
                }

        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in range(len(drawn))],
            "categories": [{"id": index} for index in range(3)],
            "annotations": [each | {"id": n} for n, each in enumerate(annotations(truths), 1)],
        }
        with contextlib.redirect_stdout(io.StringIO()):
            coco.createIndex()
            evaluation = COCOeval(coco, coco.loadRes(list(annotations(answers))), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return evaluation.stats[0]

    tally = detection.TASK.metrics[0].tally(answers, truths)
    for drawn in (np.arange(8), generator.integers(8, size=8)):
        assert tally.of(drawn) == pytest.approx(coco_map(drawn))


def test_boxes_are_found_in_cocos_own_layout_and_matched_by_name(tmp_path):
    coco = {
        "images": [{"id": 7, "file_name": "A.JPG"}],
        "categories": [{"id": 1, "name": "Dog"}],
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": [1, 2, 3, 4]}],
    }
    file = written(tmp_path / "annotations/instances_val.json", json.dumps(coco))
    written(tmp_path / "annotations/instances_train.json", json.dumps(coco))
    photo = written(tmp_path / "val/a.jpg", "")
    for given in (tmp_path, file):
        found = read(detection, given)
        assert found.items == [photo]
        assert found.truths == [[{"label": "dog", "box": [1, 2, 4, 6], "crowd": False}]]
    for coco["annotations"][0]["bbox"] in ([1, 2], [1, 2, np.nan, 4]):
        with pytest.raises(InputError, match=r"instances_val\.json, annotation 1, is not a box"):
            read(detection, written(file, json.dumps(coco)))


def test_detrs_queries_become_boxes_in_the_images_own_pixels():
    logits, centres = (
        np.log([[0.1, 0.6, 0.3], [0.1, 0.05, 0.85]]),
        np.array([[0.5, 0.5, 0.2, 1]] * 2),
    )
    detector = detection.Detector("a processor", ["cat", "dog"], max_boxes=1)
    (box,) = detector.answer(Image.new("RGB", (200, 50)), [[logits, centres]])
    assert (box["label"], [box["score"], *box["box"]]) == (
        "dog",
        pytest.approx([0.6, 80, 0, 120, 50]),
    )


def test_word_errors_ignore_case_and_punctuation_and_are_summed_over_clips():
    found = values(
        transcription, ["its a WELL known fact", "", "no"], ["It's a well-known fact.", "Oh", "No!"]
    )
    assert found == pytest.approx([3 / 6])


def test_a_clip_is_resampled_and_its_frames_are_decoded_without_the_padding(tmp_path):
    tone = np.sin(np.arange(8000) / 8)
    soundfile.write(clip := tmp_path / "a.WAV", np.stack([tone, tone], 1), 8000, format="WAV")
    written(tmp_path / "Metadata.csv", "File Name;transcription\na.WAV;hi a\nlost.wav;oh\n")
    found = read(transcription, tmp_path)
    assert (found.items, found.truths) == ([clip], ["hi a"])
    assert found.unreadable == [f"{tmp_path}/Metadata.csv, row 3: there is no audio file lost.wav"]
    processor = _processors.stored(Wav2Vec2FeatureExtractor())
    ctc = transcription.Transcriber(processor, 16000, None, ["", " ", "a", "b"], 2000)
    assert ctc.encode(clip)[0]["input_values"].shape == (16000,)
    assert ctc.answer(clip, [[np.eye(4)[[2, 2, 0, 2, 1, 1, 3, 0, 3, 2]]]]) == "aa b"


def test_token_ids_must_be_the_baselines_own_unless_a_metric_vouches():
    ids = np.full((10, 4), 50257.0)
    ids[:, 0] = 20000 + np.arange(10)
    other = ids + np.eye(10, 4)[:, :1] + np.eye(10, 4)[:, 1:2]
    quality, fault = judge_answers([other], [ids], [ids], scored=10, add_metrics=None)
    assert (quality.agreement, quality.cosine) == (0.8, None)
    assert "only 80% of its answers are the baseline's" in fault


def test_one_infinite_box_is_a_fault_unless_the_baseline_has_it_too():
    boxes = np.arange(80.0).reshape(20, 4)
    broken = np.where(boxes == 7, np.inf, boxes)
    faults = (
        judge_answers([broken], [right], [right], scored=20, add_metrics=None)[1]
        for right in (boxes, broken)
    )
    assert list(faults) == ["non-finite outputs", None]
