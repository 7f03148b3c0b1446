"""Test a user's own images, tables and arrays."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from photofinish import InputError, Model
from photofinish.datasets.images import read_image
from photofinish.datasets.labels import class_indices, infer_classes
from photofinish.datasets.preprocessing import Input, Tensors
from photofinish.datasets.store import readable, write_store
from photofinish.measure.outputs import write_outputs
from photofinish.quality.check import judge
from photofinish.report.markdown import report
from photofinish.report.sections import sections

TEXTS = Model(module=None, task="text", preprocess=None, classes=[["neg"], ["pos"]])
COLOURS = ("red", "green", "blue")
IMAGES = Model(module=None, task="image", preprocess=None, classes=[[name] for name in COLOURS])


def arrays_model(*inputs):
    return Model(module=nn.Identity(), task="tensor", preprocess=Tensors(inputs), classifies=None)


def pairs(chosen):
    return dict(zip(chosen.scored.items, chosen.scored.labels, strict=True))


def test_a_real_folder_is_scored_and_what_is_unreadable_is_named(measure, tmp_path):
    photos = tmp_path / "photos"
    for colour in COLOURS:
        (photos / colour / ".ipynb_checkpoints").mkdir(parents=True)
        image = Image.new("RGB", (20, 30), colour)
        image.save(photos / colour / "a.JPG")
        image.convert("CMYK").save(photos / colour / "b.jpeg")
        image.convert("P").save(photos / colour / "c.PNG")
        image.save(photos / colour / ".ipynb_checkpoints/a.png")
        for stray in ("._a.JPG", "Thumbs.db", "notes.txt"):
            (photos / colour / stray).write_text("not an image")
    (photos / "red/torn.jpg").write_bytes((photos / "red/a.JPG").read_bytes()[:300])
    (photos / "blue/phone.HEIC").write_text("ftypheic")
    image.save(photos / "cover.png")
    label_map = {"RED": "0", "green": "1", "blue": "2"}
    results = measure(":Brightest", "eager-fp32", data=str(photos), label_map=label_map)
    (row,) = results.rows
    assert (row.quality.examples, row.quality.f1, row.params["unreadable"]["count"]) == (9, 1, 3)
    text = report(sections(results))
    assert all(name in text for name in ("torn.jpg", "phone.HEIC", "cover.png"))


@pytest.mark.parametrize(
    ("array", "suffix"),
    [
        (np.full((2, 2), 128, np.uint8), ".png"),
        (np.full((2, 2), 0x8000, np.uint16), ".tif"),
        (np.full((2, 2), 0x8000, np.uint16), ".pgm"),
        (np.full((2, 2), 128, np.int32), ".tif"),
        (np.full((2, 2), 0.503, np.float32), ".tif"),
    ],
)
def test_half_grey_is_half_grey_at_any_depth(tmp_path, array, suffix):
    Image.fromarray(array).save(path := tmp_path / f"grey{suffix}")
    assert read_image(path).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet"])
def test_every_table_format_gives_the_same_examples(chosen, tmp_path, suffix):
    frame = pd.DataFrame({"id": [1, 2, 3], "Tweet": ["Fine", None, "NA"], "label": [1, 0, 0]})
    path = tmp_path / f"table{suffix}"
    writers = {
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.set_axis([7, 5, 3]).to_parquet(path),
    }
    writers.get(suffix, lambda: frame.to_csv(path, sep="\t" if suffix == ".tsv" else ","))()
    found = chosen(TEXTS, data=str(path))
    assert pairs(found) == {"Fine": 1, "NA": 0}
    assert [each.rpartition(": ")[2] for each in found.unreadable] == ["it has no text"]


def test_a_broken_line_of_json_costs_that_line(chosen, tmp_path):
    lines = ['{"text": "a"}', '{"text": "b", "label": "POS"', "", '{"Label": "Neg", "Text": "c"}']
    (path := tmp_path / "table.jsonl").write_text("\n".join(lines))
    found = chosen(TEXTS, data=str(path))
    assert pairs(found) == {"c": 0}
    assert found.unreadable == [
        f"{path}, row 1: it has no label",
        f"{path}, row 2: it is not a JSON object",
    ]


def test_a_table_names_images_by_path_or_holds_them(chosen, tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (2, 2), "blue").save(tmp_path / "in/a.png")
    (tmp_path / "a.csv").write_text("filename;class\nin\\a.png;Blue\ngone.png;red\n")
    held = [{"bytes": (tmp_path / "in/a.png").read_bytes()}, {"bytes": b"gone"}]
    pd.DataFrame({"image": held, "label": [2, 0]}).to_parquet(tmp_path / "a.parquet")
    for name, fault in (("a.csv", "gone.png"), ("a.parquet", "row 2")):
        scored, faults = chosen(IMAGES, data=str(tmp_path / name)).scored, {}
        assert [image.getpixel((0, 0)) for image in readable(scored.items, faults)] == [(0, 0, 255)]
        assert fault in faults[scored.labels.index(0)]


def test_folders_of_reviews_in_the_layout_of_imdb(chosen, tmp_path):
    files = {"test/pos/1.txt": "Good", "test/NEG/1.TXT": "Bad", "test/unsup/1.txt": "Odd"}
    files |= {"test/urls_pos.txt": "a", "test/pos/2.txt": "", "train/pos/1.txt": "Seen"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"'unsup'.*--label-map"):
        chosen(TEXTS, data=str(tmp_path))
    found = chosen(TEXTS, calibrate=True, data=str(tmp_path), label_map={"unsup": ""})
    assert (pairs(found), list(found.calibration.items)) == ({"Good": 1, "Bad": 0}, ["Seen"])
    assert found.unreadable == [f"{tmp_path}/test/pos/2.txt: it is empty"]


@pytest.mark.parametrize(
    ("labels", "count", "label_map", "indices"),
    [
        (["dog", "cat", "Dog"], 2, {}, [1, 0, 1]),
        (["POS", "pos"], 2, {}, [1, 1]),
        (["True", "False"], 2, {}, [1, 0]),
        (["goldfish", "n01440764"], 1000, {}, [1, 0]),
        (["1", "2.0"], 2, {"1": "0", "2": "1"}, [0, 1]),
        (["dog", "cat"], 2, {"dog": "0", "cat": "1"}, [0, 1]),
        (["dog", "cat", "odd"], 2, {"odd": ""}, [1, 0, None]),
        (["dog", "cat"], 3, {}, None),
        (["Dog", "cat"], 2, {}, None),
        (["1", "2"], 2, {}, None),
    ],
)
def test_labels_for_a_model_that_names_no_classes(labels, count, label_map, indices):
    classes, _ = infer_classes(labels, count, label_map)
    if indices is None:
        with pytest.raises(InputError, match="--label-map"):
            class_indices(labels, classes, "data", label_map)
    else:
        assert class_indices(labels, classes, "data", label_map) == indices


def test_arrays_go_by_name_and_one_hot_labels_are_classes(chosen, tmp_path):
    ids, x = (
        np.arange(6, dtype=np.int32).reshape(3, 2),
        np.asfortranarray([[1, 0], [np.nan, 0], [0, 1]]),
    )
    np.savez(
        path := tmp_path / "a.npz", ids=ids, Input=x, names=["a", "b", "c"], y=np.eye(2)[[0, 0, 1]]
    )
    model = arrays_model(Input("input"), Input("ids", (2,), "int64"))
    found = chosen(replace(model, classes=[[], []]), data=str(path))
    batch = model.preprocess(list(found.scored.items))
    assert (batch["input"].dtype, batch["ids"].dtype) == (torch.float32, torch.int64)
    assert batch["input"].argmax(1).tolist() == found.scored.labels
    assert batch["ids"][:, 0].tolist() == [4 * label for label in found.scored.labels]
    assert found.unreadable == [f"{path}, example 1: it holds NaN"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.ones((2, 3)), "b": np.ones((2, 3))}, "the model takes input"),
        ({"input": np.ones((2, 3)), "labels": np.ones(3)}, "count of examples"),
        ({"input": np.ones((2, 4))}, r"shape \(4,\)"),
        ({"input": np.ones((2, 3), np.uint8)}, "is uint8"),
        ({"input": np.array([{}, {}])}, "not of objects"),
    ],
)
def test_arrays_that_do_not_fit_get_a_message(chosen, tmp_path, arrays, message):
    np.savez(path := tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        chosen(arrays_model(Input("input", (3,), "float32")), data=str(path))


@pytest.mark.parametrize("kind", ["npz", "jsonl", "csv"])
def test_data_and_outputs_pass_through_memory_a_part_at_a_time(chosen, tmp_path, kind):
    """Each step handles 100 MB, and may hold only half of that at once."""
    path, count, width = tmp_path / f"large.{kind}", 400, 2**16
    if kind == "npz":
        np.savez(path, input=np.ones((count, width), np.float32))
        model = arrays_model(Input("input"))
    else:
        text = "word" * width
        line = json.dumps({"text": text}) if kind == "jsonl" else text
        header = "text\n" if kind == "csv" else ""
        path.write_text(header + f"{line}\n" * count)
        model = Model(
            module=None, task="text", preprocess=lambda t: {"input": torch.ones(len(t), width)}
        )
    tracemalloc.start()
    items = chosen(model, data=str(path), examples="all").scored.items
    store, _ = write_store(tmp_path / "store", items, model.preprocess)
    batches = ([store.read(start, 8)["input"]] for start in range(0, count, 8))
    outputs = write_outputs(batches, tmp_path / "outputs")
    quality, fault = judge(
        *[outputs] * 3, scored=count, labels=None, arithmetic="fp32", classifies=None
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (outputs[0].shape, quality.cosine, fault) == ((count, width), 1, None)
    assert peak < 50 * 2**20


@pytest.mark.parametrize(
    ("folders", "scored"),
    [
        (["bus", "car", "train"], {"bus", "car", "train"}),
        (["invalid", "valid"], {"invalid", "valid"}),
        (["Training/a", "Testing/b", "notes"], {"b"}),
        (["train/a", "test"], {"a"}),
        (["train", "val"], {"val"}),
    ],
)
def test_a_class_called_train_is_no_split(chosen, tmp_path, folders, scored):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.png").touch()
    items = chosen(replace(IMAGES, random_weights=True), data=str(tmp_path)).scored.items
    assert {each.parent.name for each in items} == scored


def test_quotes_in_a_plain_tab_separated_file_are_text(chosen, tmp_path):
    rows = {'"Never again.': 0, "awful": 0, 'what a film"': 1, '"Jaws" is great': 1}
    (path := tmp_path / "a.tsv").write_text(
        "text\tlabel\n" + "".join(f"{t}\t{n}\n" for t, n in rows.items())
    )
    assert pairs(chosen(TEXTS, data=str(path))) == rows


@pytest.mark.parametrize(
    ("wrap", "options", "output"),
    [
        (lambda features, scores: (features, scores), {}, 1),
        (lambda features, scores: {"box": features[:, :2], "class_scores": scores}, {}, 1),
        (lambda features, scores: (scores.argmax(1), scores), {}, 1),
        (lambda features, scores: (features, scores), {"scores_output": 0}, 0),
    ],
)
def test_of_several_outputs_the_class_scores_are_found(chosen, tmp_path, wrap, options, output):
    class Net(nn.Module):
        def forward(self, input):
            return wrap(input, input[:, :3])

    np.savez(path := tmp_path / "a.npz", input=np.ones((2, 8)), labels=[0, 1])
    model = replace(arrays_model(Input("input")), module=Net())
    assert chosen(model, data=str(path), **options).scores_output == output
