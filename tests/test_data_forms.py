"""Test that each common form of data file gives its examples, or a message with a cure."""

import gzip
import json
import pickle
import unicodedata
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from torch import nn

from photofinish import InputError, Model
from photofinish.cli import parser
from photofinish.datasets.arrays import read_arrays
from photofinish.datasets.data_spec import spec_of
from photofinish.datasets.labels import class_indices, infer_classes
from photofinish.datasets.preprocessing import Input, Tensors
from photofinish.interfaces import ModelRequest
from photofinish.loading.sources import task_of
from photofinish.loading.texts import read_tokens
from photofinish.options import values

TEXTS = Model(module=None, task="text", preprocess=None, classes=[["neg"], ["pos"]])
IMAGES = Model(module=None, task="image", preprocess=None, classes=[["cat"], ["dog"]])
REVIEWS = pd.DataFrame({"text": ["Très bien", "Dull, sadly", "Fine"], "label": [1, 0, 1]})
X = np.array([[0.1, 1700000001.5], [-2.25, 3], [4, 0.5]])
Y = [1, 0, 1]


def tensors(*inputs):
    preprocess = Tensors(inputs or [Input("input")])
    return Model(module=nn.Identity(), task="tensor", preprocess=preprocess, classes=[[], []])


def pairs(found, describe=lambda item: item):
    return sorted(zip(map(describe, found.scored.items), found.scored.labels, strict=True))


def rows(found):
    return pairs(found, lambda item: item["input"].tolist())


def expected(items):
    return sorted(zip(items, Y, strict=True))


def write(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def arrow_stream(frame):
    table, sink = pa.Table.from_pandas(frame), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


TABLE_FILES = {
    "a.csv.gz": gzip.compress(REVIEWS.to_csv(index=False).encode()),
    "a.jsonl.GZ": gzip.compress(REVIEWS.to_json(orient="records", lines=True).encode()),
    "array.json": REVIEWS.to_json(orient="records", indent=2),
    "array.jsonl": REVIEWS.to_json(orient="records"),
    "lines.json": REVIEWS.to_json(orient="records", lines=True),
    "columns.json": REVIEWS.to_json(),
    "split.json": REVIEWS.to_json(orient="split"),
    "lists.json": json.dumps(REVIEWS.to_dict("list")),
    "wrapped.json": json.dumps({"version": 1, "data": REVIEWS.to_dict("records")}),
}


@pytest.mark.parametrize("name", TABLE_FILES)
def test_compressed_and_json_tables_give_their_examples(chosen, tmp_path, name):
    found = chosen(TEXTS, data=write(tmp_path / name, TABLE_FILES[name]))
    assert pairs(found) == expected(REVIEWS.text)


OTHER = pd.DataFrame({"text": ["Seen"], "label": [0]})
FOLDERS = {
    "parts": {"part-0.parquet": REVIEWS[:1], "part-1.parquet": REVIEWS[1:], "_SUCCESS": ""},
    "partitions": {
        f"label={label}/0.parquet": part[["text"]] for label, part in REVIEWS.groupby("label")
    },
    "hub": {
        "README.md": "",
        "data/test-00000-of-00001.parquet": REVIEWS,
        "data/train-00000-of-00001.parquet": OTHER,
    },
    "save_to_disk": {
        "dataset_dict.json": "{}",
        "test/state.json": "{}",
        "test/data-00000-of-00001.arrow": arrow_stream(REVIEWS),
        "test/cache-1f.arrow": arrow_stream(OTHER),
        "train/data-00000-of-00001.arrow": arrow_stream(OTHER),
    },
}


@pytest.mark.parametrize("layout", FOLDERS)
def test_a_folder_of_shards_is_one_table_and_calibrates_on_train(chosen, tmp_path, layout):
    for name, content in FOLDERS[layout].items():
        write(tmp_path / name, content.to_parquet() if name.endswith("parquet") else content)
    has_train = any("train" in name for name in FOLDERS[layout])
    found = chosen(TEXTS, calibrate=has_train, data=str(tmp_path))
    assert pairs(found) == expected(REVIEWS.text)
    assert not has_train or list(found.calibration.items) == ["Seen"]


@pytest.mark.parametrize(
    ("second", "frame", "message"),
    [
        ("a/1.parquet", OTHER[["text"]], "has the columns"),
        ("b/0.parquet", OTHER, "several folders"),
    ],
)
def test_a_folder_of_different_tables_is_refused(chosen, tmp_path, second, frame, message):
    write(tmp_path / "a/0.parquet", REVIEWS.to_parquet())
    write(tmp_path / second, frame.to_parquet())
    with pytest.raises(InputError, match=message):
        chosen(TEXTS, data=str(tmp_path))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_read_when_named_and_refused_with_the_option(
    chosen, tmp_path, encoding
):
    request = parser.request_of(parser.from_keywords("run", ["m"], {"encoding": encoding}))
    table = write(tmp_path / "a.csv", REVIEWS.to_csv(index=False).encode(encoding))
    assert pairs(chosen(TEXTS, data=table, encoding=request.encoding)) == expected(REVIEWS.text)
    prose = "Un café près de la rivière."
    file = write(tmp_path / "texts/pos/a.txt", prose.encode(encoding))
    folder = str(tmp_path / "texts")
    assert pairs(chosen(TEXTS, data=folder, encoding=request.encoding)) == [(prose, 1)]

    def letters(text, **options):
        return {"input_ids": list(text)}

    assert read_tokens(spec_of(file, request), letters, None) == list(prose)
    for data in (table, folder):
        with pytest.raises(InputError, match="--encoding"):
            chosen(TEXTS, data=data)
    with pytest.raises(InputError, match="--encoding"):
        read_tokens(spec_of(file, ModelRequest(name="m")), letters, None)


@pytest.mark.parametrize("command", ["run", "generate", "train", "estimate"])
@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(command, name):
    with pytest.raises(InputError, match="not a text encoding"):
        parser.from_keywords(command, ["m"], {"encoding": name})


def test_unused_columns_are_named(chosen, tmp_path):
    data = write(tmp_path / "a.csv", "query,text,label,,\nwhy,Fine,1,x,\n")
    note = "These columns of a.csv are not used: {}column 4 (no name)."
    assert chosen(TEXTS, data=data).notes == [note.format("query, ")]
    embedder = replace(TEXTS, classifies=False)
    assert chosen(embedder, data=data).notes == [note.format("query, label, ")]


@pytest.mark.parametrize(
    ("metadata", "prefix", "folder"),
    [("metadata.csv", "", ""), ("metadata.csv", "x/", "x"), ("test/metadata.csv", "", "test")],
)
def test_images_take_their_labels_from_a_metadata_table(chosen, tmp_path, metadata, prefix, folder):
    for name in "abc":
        write(tmp_path / folder / f"{name}.png")
    write(tmp_path / metadata, f"file_name,label\n{prefix}a.png,dog\n{prefix}b.png,cat\n")
    found = chosen(IMAGES, data=str(tmp_path))
    assert pairs(found, lambda path: path.name) == [("a.png", 1), ("b.png", 0)]
    assert found.unreadable == [f"{tmp_path / folder}/c.png: metadata.csv gives it no label"]


def test_metadata_without_a_usual_label_column_is_named(chosen, tmp_path):
    write(tmp_path / "a.png")
    write(tmp_path / "metadata.csv", "file_name,animal\na.png,dog\n")
    assert "animal" in chosen(IMAGES, data=str(tmp_path)).notes[-1]
    assert chosen(IMAGES, data=str(tmp_path), label_column="animal").scored.labels == [1]


@pytest.mark.parametrize("levels", ["pets", "archive/pets", "pets/val", "val/val"])
def test_an_unpacked_archive_may_have_more_levels(chosen, tmp_path, levels):
    for name in (f"{levels}/cat/a.png", f"{levels}/dog/b.png", "__MACOSX/a.png", "README.txt"):
        write(tmp_path / name)
    found = chosen(IMAGES, data=str(tmp_path))
    assert pairs(found, lambda path: path.name) == [("a.png", 0), ("b.png", 1)]


def test_a_single_class_with_folders_of_its_own_stays_a_class(chosen, tmp_path):
    write(tmp_path / "dog/0/a.png")
    write(tmp_path / "dog/1/b.png")
    assert chosen(IMAGES, data=str(tmp_path)).scored.labels == [1, 1]


@pytest.mark.parametrize(
    "content",
    [
        "tabby cat\ndog\n",
        "\ufefftabby cat \r\ndog\r\n\r\n",
        "0 tabby cat\n1 dog",
        "dog,1\ntabby cat,0",
        "# Classes\ntabby cat=0\ndog=1\n",
        '["tabby cat", "dog"]',
    ],
)
def test_a_file_of_classes_is_a_label_map(tmp_path, content):
    found = values.label_map(write(tmp_path / "classes.txt", content))
    assert found == {"tabby cat": "0", "dog": "1"}


def test_a_class_that_is_listed_twice_is_refused_only_where_it_is_used(tmp_path):
    label_map = values.label_map(write(tmp_path / "classes.txt", "crane\ndog\ncrane"))
    assert class_indices(["dog"], [[]] * 3, "data", label_map) == [1]
    with pytest.raises(InputError, match="0 or 2"):
        class_indices(["crane"], [[]] * 3, "data", label_map)


@pytest.mark.parametrize(
    ("labels", "count", "indices"),
    [(["1", "2", "3"], 3, [0, 1, 2]), (["3.0", "1.0"], 3, [2, 0]), (["1", "-1"], 2, [1, 0])],
)
def test_the_hint_for_labels_that_do_not_start_at_0_keeps_their_order(labels, count, indices):
    with pytest.raises(InputError) as refused:
        class_indices(labels, [[]] * count, "data")
    label_map = values.label_map(str(refused.value).rpartition("--label-map=")[2])
    assert class_indices(labels, [[]] * count, "data", label_map) == indices


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_accents_match_in_either_form_and_sort_as_image_folder_does(form):
    labels = [unicodedata.normalize(form, "éclair"), "flan"]
    for other in ("NFC", "NFD"):
        label_map = {unicodedata.normalize(other, "Éclair"): "1", "flan": "0"}
        assert class_indices(labels, [[], []], "data", label_map) == [1, 0]
    inferred = class_indices(labels, infer_classes(labels, 2, {})[0], "data")
    assert inferred == [sorted(labels).index(label) for label in labels]


@pytest.mark.parametrize(
    ("arrays", "unused"),
    [
        ({"arr_0": X, "arr_1": Y}, None),
        ({"X": X, "y_true": Y, "y_pred": [0, 0, 0]}, "y_pred"),
        ({"X_test": X, "y_test": Y}, None),
        ({"x_train": X[:1], "y_train": [0], "x_test": X, "y_test": Y}, "x_train, y_train"),
        ({"val_images": X, "val_labels": np.c_[Y], "ids": np.array([{}] * 3)}, "ids"),
    ],
)
def test_arrays_under_usual_names_keep_their_labels_and_float64(chosen, tmp_path, arrays, unused):
    np.savez(path := tmp_path / "a.npz", **arrays)
    found = chosen(tensors(), calibrate="x_train" in arrays, data=str(path))
    assert rows(found) == expected(X.tolist())
    assert unused is None or f"These arrays of a.npz are not used: {unused}." in found.notes
    if "x_train" in arrays:
        assert [each["input"].tolist() for each in found.calibration.items] == X[:1].tolist()


def test_one_missing_label_costs_one_example(chosen, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X, y=[1, np.nan, 0])
    found = chosen(tensors(), data=str(path))
    assert rows(found) == [(X[0].tolist(), 1), (X[2].tolist(), 0)]
    assert found.unreadable == [f"{path}, example 1: it has no label"]


def test_an_npy_file_is_one_input_without_labels(chosen, tmp_path):
    np.save(path := tmp_path / "a.npy", X)
    scored = chosen(tensors(), data=str(path)).scored
    assert sorted(item["input"].tolist() for item in scored.items) == sorted(X.tolist())
    assert scored.labels is None


def test_an_array_is_not_opened_again_for_each_row(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "a.npz", x=np.arange(100_000.0)[:, None])
    opened, open_memmap = [], np.lib.format.open_memmap

    def counted(file, **options):
        opened.append(file)
        return open_memmap(file, **options)

    monkeypatch.setattr(np.lib.format, "open_memmap", counted)
    items = read_arrays(path, "a", [Input("x")], tmp_path, None).items
    assert [item["x"][0] for item in items[::1000]] == list(range(0, 100_000, 1000))
    assert len(opened) < 5
    assert len(pickle.dumps(items[:10])) < 1000


NUMBERS = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": Y})
NUMBER_FILES = {
    "plain.csv": NUMBERS.to_csv(index=False),
    "indexed.csv": NUMBERS.assign(id=[7, 8, 9], name="Ann").to_csv(),
    "german.csv": "Werte;;\r\n" + NUMBERS.to_csv(index=False, sep=";", decimal=","),
    "numbered.csv": NUMBERS.set_axis([0, 1, "y"], axis=1).to_csv(index=False),
    "a.jsonl": "\n".join(map(json.dumps, NUMBERS.to_dict("records"))),
    "a.parquet": NUMBERS.to_parquet(),
    "lists.parquet": pd.DataFrame({"embedding": X.tolist(), "label": Y}).to_parquet(),
}


@pytest.mark.parametrize("name", NUMBER_FILES)
def test_a_table_of_numbers_gives_its_exact_values(chosen, tmp_path, name):
    data = write(tmp_path / name, NUMBER_FILES[name])
    assert task_of(spec_of(data, ModelRequest(name="m")), has_tokenizer=False) == "tensor"
    found = chosen(tensors(), data=data)
    assert rows(found) == expected(X.tolist())
    unused = "These columns of indexed.csv are not used: column 1 (no name), id, name."
    assert (unused in found.notes) == (name == "indexed.csv")


@pytest.mark.parametrize(
    "row",
    [
        '"2,000","1,234,567.5",(0.25)',
        '2.000,"1.234.567,5","-0,25"',
        '2\u00a0000,"1 234 567,5","\u22120,25"',
        "2'000,1'234'567.5,-2.5E-01",
    ],
)
def test_numbers_as_spreadsheets_format_them_keep_their_values(chosen, tmp_path, row):
    data = write(tmp_path / "a.csv", f"a,b,c,label\n{row},1\n")
    assert rows(chosen(tensors(), data=data)) == [([2000, 1234567.5, -0.25], 1)]


@pytest.mark.parametrize("delimiter", [",", " "])
def test_numbers_without_a_header_keep_their_first_row(chosen, tmp_path, delimiter):
    np.savetxt(path := tmp_path / "a.txt", NUMBERS, delimiter=delimiter)
    assert rows(chosen(tensors(), data=str(path), label_column="3")) == expected(X.tolist())


def test_columns_of_lists_feed_several_inputs_by_name(chosen, tmp_path):
    frame = pd.DataFrame({"mask": [[1, 0]], "ids": [[5, 6]], "text": ["a"], "label": [1]})
    data = write(tmp_path / "a.parquet", frame.to_parquet())
    (item,) = chosen(tensors(Input("ids"), Input("mask")), data=data).scored.items
    assert (item["ids"].tolist(), item["mask"].tolist(), item["ids"].dtype) == ([5, 6], [1, 0], int)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b,label\n"1,234",2,0\n', "row 2, has '1,234' in a"),
        ("a;b;label\n0,5;1.25;0\n", "row 2, has '0,5' in a"),
        ("a,b,label\n1,2,0\n1,high,0\n", "row 3, has 'high' in b"),
        ("a,b,label\n1,12%,0\n", "'12%' in b"),
        ("a,b,outcome\n1,2,0\n", r"3 columns \(a, b, outcome\).*--label-column"),
        ("a,b,label\n1,NA,0\n,2,0\n", "row 2: a number is missing"),
    ],
)
def test_an_ambiguous_table_of_numbers_is_refused(chosen, tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        chosen(tensors(Input("input", (2,), "float32")), data=write(tmp_path / "a.csv", content))


def test_a_table_of_images_is_no_table_of_numbers(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    data = write(tmp_path / "a.csv", "file,width,height,label\na.png,2,2,0\n")
    assert task_of(spec_of(data, ModelRequest(name="m")), has_tokenizer=False) == "image"


def test_a_module_is_scored_on_a_table_of_numbers(api, tmp_path):
    content = "größe;tiefe;label\n" + "1,5;0;0\n0;2,5;1\n" * 4
    data = write(tmp_path / "a.csv", content.encode("cp1252"))
    quick = {"backends": "eager-fp32", "batch_sizes": [4], "final_pairs": 0, "device": "cpu"}
    (row,) = api.benchmark(nn.Identity(), data, encoding="cp1252", rounds=2, **quick).rows
    assert (row.quality.examples, row.quality.f1) == (8, 1)
