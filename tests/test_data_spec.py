"""The text of `--data` becomes one value that says where the data is and what kind it is."""

import subprocess
import sys

import pytest

from photofinish import InputError, ModelRequest
from photofinish.datasets.data_spec import resolve, spec_of
from photofinish.datasets.locations import check_exists
from photofinish.loading.sources import has_train_split
from photofinish.request import Request

OPTIONS = ModelRequest(name="m")


@pytest.fixture
def create(tmp_path, monkeypatch):
    """Create empty files in a new current folder, which is also the home folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def create(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()

    return create


@pytest.mark.parametrize(
    ("given", "files", "kind", "train_split"),
    [
        ("a.NPY", ["a.NPY"], "arrays", False),
        ("a.csv.gz", ["a.csv.gz"], "table", False),
        ("a.md", ["a.md"], "other", False),
        ("d", ["d/cat/1.png", "d/metadata.parquet"], "folder", False),
        ("d", ["d/train/cat/1.png", "d/val/cat/1.png"], "folder", True),
        ("d.parquet", ["d.parquet/part-0.parquet"], "shards", False),
        ("d", ["d/train-0.parquet", "d/test-0.parquet"], "shards", True),
        ("IMDb", [], "download", True),
        ("imdb", ["imdb/pos/1.txt", "imdb/neg/1.txt"], "folder", False),
    ],
)
def test_the_kind_of_data_follows_from_its_name_and_files(create, given, files, kind, train_split):
    create(*files)
    check_exists(given)
    data = spec_of(given, OPTIONS)
    assert (data.kind, has_train_split(data)) == (kind, train_split)
    assert data.download == ("imdb" if kind == "download" else None)


@pytest.mark.parametrize("given", ["d", "~/d"])
def test_resolved_data_keeps_its_files_and_options_in_another_folder(
    create, tmp_path, monkeypatch, given
):
    create("d/train-0.parquet", "d/test-1.parquet", "d/test-0.parquet")
    request = Request(models=(), encoding="cp1252", text_column="review", label_column="stars")
    data = spec_of(given, request)
    monkeypatch.chdir(tmp_path / "d")
    assert (data.given, data.path) == (given, tmp_path / "d")
    assert (data.encoding, data.text_column, data.label_column) == ("cp1252", "review", "stars")
    assert data.table(train=False).shards == [tmp_path / f"d/test-{i}.parquet" for i in (0, 1)]
    assert data.table(train=True).shards == [tmp_path / "d/train-0.parquet"]


def test_data_that_is_left_out_is_none_and_data_that_is_missing_is_refused(create):
    assert resolve(None, OPTIONS) is None
    with pytest.raises(InputError, match=r"no file or folder a\.npz; .* imagenette, imdb"):
        check_exists("a.npz")


def test_the_parent_process_can_resolve_data_without_importing_torch():
    code = "import sys, photofinish.datasets.data_spec; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
