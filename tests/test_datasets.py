"""Test reading, labelling and sampling the examples of a dataset."""

import csv
import functools
import hashlib
import http.server
import shutil
import tarfile
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.datasets import Imagenette

from photofinish import InputError, Model
from photofinish.datasets.images import read_image
from photofinish.datasets.labels import class_indices, imagenet_classes
from photofinish.datasets.store import write_store
from photofinish.datasets.tables import read_table
from photofinish.loading.sampling import stratified_order

IMAGES = Model(module=None, task="image", preprocess=None, classes=imagenet_classes())
TEXTS = Model(module=None, task="text", preprocess=None, classes=[["bad"], ["good"]])


def make_folder(root, counts):
    for label, count in counts.items():
        (root / label).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (8, 8), (4 * index, len(label), 0)).save(
                root / label / f"{index}.JPEG"
            )
    return str(root)


@pytest.mark.parametrize(
    "names",
    [
        ("n01440764", "n02102040", "n03888257"),
        ("Tench", "english_springer", "parachute"),
        ("0", "217", "701"),
    ],
)
@pytest.mark.quick
def test_folders_map_to_the_models_own_classes(chosen, tmp_path, names):
    """Numbering a few ImageNet folders in sorted order would give wrong labels and no F1."""
    scored = chosen(IMAGES, data=make_folder(tmp_path, dict.fromkeys(names, 2))).scored
    found = {
        item.parent.name: label for item, label in zip(scored.items, scored.labels, strict=True)
    }
    assert found == dict(zip(names, (0, 217, 701), strict=True))


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("crane", "several classes"),
        ("dogs", "not a class"),
        ("1000", "0 to 999"),
        ("-1", "not a class"),
    ],
)
def test_a_label_that_is_unknown_or_ambiguous_is_refused(label, message):
    with pytest.raises(InputError, match=message):
        class_indices([label], IMAGES.classes, "photos")


@pytest.mark.quick
def test_a_sample_is_seeded_and_stratified(chosen, tmp_path):
    """Taking the first files of a folder that is sorted by class would score only one class."""
    data = make_folder(tmp_path, {"0": 50, "1": 30, "2": 20})
    scored = chosen(IMAGES, data=data, examples=20).scored
    assert Counter(scored.labels) == {0: 10, 1: 6, 2: 4}
    assert list(scored.items) == list(chosen(IMAGES, data=data, examples=20).scored.items)


@pytest.mark.quick
def test_a_rare_class_gets_more_than_its_share_of_a_sample(chosen, tmp_path):
    """Half of the 24 examples are divided equally among the three classes."""
    data = make_folder(tmp_path, {"0": 60, "1": 35, "2": 5})
    counts = Counter(chosen(IMAGES, data=data, examples=24).scored.labels)
    assert (counts[2], counts.total()) == (4, 24)


@given(st.lists(st.integers(0, 4), max_size=60))
def test_the_stratified_order_holds_every_example_once(labels):
    assert sorted(stratified_order(labels)) == list(range(len(labels)))


def test_calibration_is_set_aside_only_where_it_is_needed(chosen, tmp_path):
    data = make_folder(tmp_path, {"0": 20, "1": 20})
    assert len(chosen(IMAGES, data=data).scored.items) == 40
    both = chosen(IMAGES, calibrate=True, data=data)
    assert (len(both.scored.items), len(both.calibration.items)) == (36, 4)
    assert not set(both.scored.items) & set(both.calibration.items)


def test_calibration_data_that_is_also_scored_is_refused(measure, tmp_path):
    data = make_folder(tmp_path / "photos", {"0": 3})
    copy = shutil.copytree(data, tmp_path / "copy")
    with pytest.raises(InputError, match="also scored"):
        measure("cnn", "onnx-int8", data=data, calibration_data=str(copy))


def test_imagenet_mini_is_found_unasked_and_calibrates_on_train(chosen, tmp_path, monkeypatch):
    monkeypatch.setenv("PHOTOFINISH_HOME", str(tmp_path))
    make_folder(tmp_path / "data/cats-and-dogs/val", {"cats": 1})
    assert chosen(IMAGES).scored.labels is None
    make_folder(tmp_path / "data/imagenet-mini/val", {"n01443537": 3})
    make_folder(tmp_path / "data/imagenet-mini/train", {"n01443537": 5})
    found = chosen(IMAGES, calibrate=True)
    assert found.scored.labels == [1, 1, 1]
    assert [item.parts[-3] for item in found.calibration.items] == ["train"] * 5


def test_a_model_with_its_own_examples_leaves_data_aside(measure, tmp_path):
    (row,) = measure("digits", "eager-fp32", data=make_folder(tmp_path / "d", {"0": 1})).rows
    assert row.params["dataset"] == "held-out digits"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Serve `tmp_path` over HTTP on this host, and yield the address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}"
        web.shutdown()


def test_imagenette_is_downloaded_and_unpacked(chosen, tmp_path, monkeypatch, served):
    """This runs torchvision's own download, pointed at a small archive of the same layout."""
    for split in ("train", "val"):
        make_folder(tmp_path / "imagenette2-320" / split, {"n01440764": 1, "n03888257": 1})
    archive = tmp_path / "imagenette2-320.tgz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(tmp_path / "imagenette2-320", "imagenette2-320")
    checksum = hashlib.md5(archive.read_bytes()).hexdigest()
    monkeypatch.setitem(Imagenette._ARCHIVES, "320px", (f"{served}/{archive.name}", checksum))
    found = chosen(IMAGES, calibrate=True, data="imagenette")
    assert sorted(found.scored.labels) == [0, 701]
    assert {item.parts[-3] for item in found.calibration.items} == {"train"}


def test_imdb_comes_through_the_hub_client(chosen, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="cannot download imdb"):
        chosen(TEXTS, data="imdb")
    repository, commit = tmp_path / "datasets--stanfordnlp--imdb", "0" * 40
    (files := repository / "snapshots" / commit / "plain_text").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for split in ("train", "test"):
        frame = pd.DataFrame({"text": [f"from {split}"], "label": [1]})
        frame.to_parquet(files / f"{split}-00000-of-00001.parquet")
    found = chosen(TEXTS, calibrate=True, data="imdb")
    assert (list(found.scored.items), found.scored.labels) == (["from test"], [1])
    assert list(found.calibration.items) == ["from train"]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Fine, really",1\nNA,0\n',
        "label\ttext\n1\tFine, really\n0\tNA\n",
        "\ufeffTEXT;Label\r\nFine, really;Good\r\n;\r\n\r\nNA;BAD\r\n",
        'My reviews\n\nid, Sentence , sentiment,\n7, "Fine, really", 1.0,\n8, NA, 0.00e+00,\n',
        "sep=|\ntext|label\nFine, really|1\ntext|label\nNA|0",
    ],
    ids=["csv", "tsv", "spreadsheet", "title and spaces", "repeated header"],
)
def test_tables_as_people_save_them_give_the_same_examples(chosen, tmp_path, content):
    (path := tmp_path / "reviews.CSV").write_bytes(content.encode())
    scored = chosen(TEXTS, data=str(path)).scored
    assert dict(zip(scored.items, scored.labels, strict=True)) == {"Fine, really": 1, "NA": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"text,label\n", "no examples"),
        (b"words,more,label\nfine,a,1\n", "--text-column"),
        (b"text,stars\nfine,1\n", "--label-column"),
        (b"text,review,label\na,b,1\n", "'text' and 'review'"),
        (b"text,label\nfine, really,1\n", "row 2, has more cells"),
        (b'text,label\n"fine,1\ndull,0\n', "row 2"),
        (b"text,label\ncaf\xe9,1\n", "--encoding cp1252"),
    ],
)
def test_an_ambiguous_table_gets_a_message(tmp_path, content, message):
    (path := tmp_path / "reviews.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(path, "reviews", "text", tmp_path)


def test_a_table_of_texts_alone_keeps_its_commas(tmp_path):
    (path := tmp_path / "texts.csv").write_text('text\n"Fine, really"\nDull, sadly\n')
    source = read_table(path, "texts", "text", tmp_path)
    assert (list(source.items), source.labels) == (["Fine, really", "Dull, sadly"], None)


@given(
    texts=st.lists(st.text('ab ,;|\t"\n', min_size=1).map(lambda t: f"x{t}x"), min_size=1),
    separator=st.sampled_from(",;\t|"),
)
def test_any_text_survives_any_separator(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [("text", "label"), *((t, 1) for t in texts)]
        )
    assert list(read_table(path, "table", "text", path.parent).items) == texts


def test_data_of_the_wrong_kind_is_refused(chosen, tmp_path):
    data = make_folder(tmp_path, {"0": 1})
    with pytest.raises(InputError, match="table"):
        chosen(TEXTS, data=data)
    with pytest.raises(InputError, match="no file or folder"):
        chosen(IMAGES, data=str(tmp_path / "missing"))
    assert chosen(replace(IMAGES, random_weights=True), data=data).scored.labels is None


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    (exif := Image.Exif())[0x0112] = 6
    Image.new("L", (4, 2)).save(tmp_path / "turned.jpg", exif=exif)
    (tmp_path / "torn.jpg").write_bytes(b"\xff\xd8")
    assert read_image(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert read_image(tmp_path / "turned.jpg").size == (2, 4)
    with pytest.raises(InputError, match=r"torn\.jpg"):
        read_image(tmp_path / "torn.jpg")


@given(count=st.integers(1, 70), start=st.integers(0, 200), size=st.integers(1, 200))
def test_a_stored_batch_wraps_around(tmp_path_factory, count, start, size):
    folder = Path(tmp_path_factory.mktemp("store"), "inputs")
    store, _ = write_store(folder, range(count), lambda items: {"x": torch.tensor(items)})
    assert store.read(start, size)["x"].tolist() == [(start + i) % count for i in range(size)]
