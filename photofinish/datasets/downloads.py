"""Downloads the public datasets that `--data` takes by name."""

from pathlib import Path

from photofinish.errors import InputError, one_line
from photofinish.storage import cache


def download(name: str, train: bool) -> Path:
    """Download one split of a dataset, and return the path of its folder or table."""
    try:
        return _imagenette(train) if name == "imagenette" else _imdb(train)
    except Exception as error:
        raise InputError(
            f"cannot download {name} ({one_line(error)}); check the network, or give --data a path"
        ) from error


def _imagenette(train: bool) -> Path:
    from torchvision.datasets import Imagenette

    entry = cache.entry(
        "imagenette", "320px", lambda to: Imagenette(to, size="320px", download=True)
    )
    return entry.folder / "imagenette2-320" / ("train" if train else "val")


def _imdb(train: bool) -> Path:
    from huggingface_hub import hf_hub_download

    file = f"plain_text/{'train' if train else 'test'}-00000-of-00001.parquet"
    return Path(hf_hub_download("stanfordnlp/imdb", file, repo_type="dataset"))
