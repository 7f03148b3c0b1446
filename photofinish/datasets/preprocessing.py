"""The usual ways to turn items into tensors. Each can write itself as source, for an export.

The source of `stack` and `pixels` is pasted into exports, so they may use only NumPy and Pillow.
"""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from photofinish.interfaces import Inputs

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TOKENIZER_SOURCE = """
from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(str(HERE / "tokenizer.json"))
if LARGEST:
    cut = {"max_length": LARGEST[0], "stride": min(TOKENIZER.truncation["stride"], LARGEST[0] // 3)}
    TOKENIZER.enable_truncation(**TOKENIZER.truncation | cut)
"""


@dataclass(frozen=True)
class Input:
    """One argument of a model, without its batch dimension. An unknown field or size is None.

    Random integers that are drawn for this input lie below `bound`.
    """

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None
    optional: bool = False
    bound: int = 2

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(own in (None, size) for own, size in pairs)


@dataclass(frozen=True)
class Tensors:
    """Preprocessing for items that are already named arrays."""

    inputs: Sequence[Input]

    def __call__(self, items: Sequence[Mapping[str, Any]]) -> Inputs:
        return _tensors(stack(items, self._dtypes))

    def in_given_types(self, items: Sequence[Mapping[str, Any]]) -> Inputs:
        """Return the same batch, but keep its floats in the type that they came in."""
        return _tensors(stack(items, self._dtypes, floats=None))

    def export(self, folder: Path) -> str:
        return _source(stack, f"{self._dtypes!r}")

    @property
    def _dtypes(self) -> dict[str, str | None]:
        return {each.name: each.dtype for each in self.inputs}


def stack(
    items: Any, dtypes: dict[str, str | None], floats: str | None = "float32"
) -> dict[str, np.ndarray]:
    """Stack items that are each a dictionary with an array per input."""
    batch = {}
    for name in (name for name in dtypes if name in items[0]):
        array = np.stack([item[name] for item in items])
        batch[name] = array.astype(
            (floats if array.dtype.kind == "f" else dtypes[name]) or array.dtype
        )
    return batch


@dataclass(frozen=True, kw_only=True)
class Images:
    """Preprocessing that resizes, centre-crops and normalizes images as torchvision does."""

    name: str
    shape: tuple[int, ...]
    crop_share: float = 0.875
    squash: bool = False
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    channels_last: bool = False
    dtype: str = "float32"

    def __call__(self, items: Sequence[Image.Image]) -> Inputs:
        return _tensors(pixels(items, dataclasses.asdict(self)))

    def export(self, folder: Path) -> str:
        return _source(pixels, repr(dataclasses.asdict(self)))

    def __str__(self) -> str:
        scale = f"mean {list(self.mean)}, std {list(self.std)}"
        scale = "values 0 to 255" if self.dtype == "uint8" else scale
        return f"{self.interpolation} resize, central {self.crop_share:.1%} kept, {scale}"


def pixels(items: Any, settings: dict[str, Any]) -> dict[str, np.ndarray]:
    channels, height, width = settings["shape"]
    min_height, min_width = (int(side / settings["crop_share"]) for side in (height, width))
    arrays = []
    for image in items:
        if settings["squash"]:
            size = (min_width, min_height)
        elif image.width * min_height <= image.height * min_width:
            size = (min_width, int(min_width * image.height / image.width))
        else:
            size = (int(min_height * image.width / image.height), min_height)
        image = image.resize(size, Image.Resampling[settings["interpolation"].upper()])
        left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
        image = image.crop((left, top, left + width, top + height))
        arrays.append(np.atleast_3d(image.convert("L" if channels == 1 else "RGB")))
    batch = np.stack(arrays).transpose(0, 3, 1, 2).astype(settings["dtype"], order="C")
    if settings["dtype"] != "uint8":
        batch /= 255
        batch -= np.array(settings["mean"], np.float32).reshape(-1, 1, 1)
        batch /= np.array(settings["std"], np.float32).reshape(-1, 1, 1)
    batch = batch.transpose(0, 2, 3, 1) if settings["channels_last"] else batch
    return {settings["name"]: np.ascontiguousarray(batch)}


@dataclass(frozen=True)
class Tokens:
    """Preprocessing by a Transformers tokenizer, which pads or cuts each text to one length.

    An item is a text or a pair of texts. `inputs`, if given, selects which of the tokenizer's
    outputs are kept. `max_length` is the most that the model takes, if its length is free.
    """

    tokenizer: Any
    length: int
    inputs: Sequence[Input] | None = None
    max_length: int | None = None
    padding: str = "max_length"

    def __call__(self, items: Sequence[Any]) -> Inputs:
        settings = {"padding": self.padding, "truncation": True, "max_length": self.length}
        if self.inputs is None:
            return dict(self.tokenizer(list(items), return_tensors="pt", **settings))
        found = self.tokenizer(list(items), return_token_type_ids=True, **settings)
        return _tensors({i.name: np.array(found[i.name], i.dtype or "int64") for i in self.inputs})

    def cuts(self, item: Any) -> bool:
        return len(self.tokenizer([item], verbose=False)["input_ids"][0]) > self.length

    def export(self, folder: Path) -> str:
        # A call stores its padding and truncation in the tokenizer, and so in the saved file.
        dtypes = {name: str(tensor.numpy().dtype) for name, tensor in self(["a"]).items()}
        self.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        return f"""{TOKENIZER_SOURCE}
FIELDS = {{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}


def preprocess(items):
    encodings = TOKENIZER.encode_batch([e if isinstance(e, str) else tuple(e) for e in items])
    return {{
        name: np.array([getattr(each, FIELDS[name]) for each in encodings], dtype)
        for name, dtype in {dtypes!r}.items()
    }}
"""


def _tensors(arrays: Mapping[str, np.ndarray]) -> Inputs:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _source(function: Any, settings: str) -> str:
    return f"""
SETTINGS = {settings}


{inspect.getsource(function)}

def preprocess(items):
    return {function.__name__}(items, SETTINGS)
"""
