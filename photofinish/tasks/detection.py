"""Object detection: photographs with COCO's JSON, scored by mean average precision."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from photofinish.datasets.folder_files import files_under
from photofinish.datasets.free_shapes import Example, FreeShape
from photofinish.datasets.images import as_rgb
from photofinish.datasets.labels import class_indices
from photofinish.datasets.text_files import open_text, suffix_of
from photofinish.errors import InputError, one_line
from photofinish.interfaces import Head, ModelRequest
from photofinish.tasks import _processors
from photofinish.tasks._average_precision import mean_average_precision
from photofinish.tasks._processors import restored
from photofinish.tasks._task import Reading, TaskData, TaskMetric, TaskType

# COCO scores this many boxes of an image.
MAX_BOXES = 100


@dataclass(frozen=True)
class Detector:
    """An item is an image or its path. The answer lists its boxes, by descending score.

    A box is `[left, top, right, bottom]` in the image's own pixels. A model without a `processor`
    is torchvision's, which resizes images and chooses its boxes by itself.
    """

    processor: str | None
    labels: list[str]
    max_boxes: int

    def encode(self, item: Any) -> list[Example]:
        image = as_rgb(item if isinstance(item, Image.Image) else Image.open(item))
        if self.processor is None:
            pixels = np.asarray(image, np.float32).transpose(2, 0, 1) / 255
            return [{"pixel_values": pixels, "pixel_mask": np.ones(pixels.shape[1:], np.int64)}]
        batch = restored(self.processor)([image], return_tensors="pt")
        return [{name: each[0].numpy() for name, each in batch.items()}]

    def answer(self, item: Any, outputs: Any) -> list[dict[str, Any]]:
        if self.processor is None:
            boxes, classes, scores, _ = outputs[0]
        else:
            boxes, classes, scores = self.from_queries(*outputs[0][:2])
            boxes = boxes * (self.upright_size(item) * 2)
        return [
            {
                "label": self.labels[int(classes[i])],
                "score": float(scores[i]),
                "box": boxes[i].tolist(),
            }
            for i in np.argsort(-scores, kind="stable")[: self.max_boxes]
        ]

    def from_queries(self, logits: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the boxes, classes and scores of a DETR-style model's queries.

        DETR has a softmax with a "no object" class. Its successors have a sigmoid for each class.
        """
        boxes = np.hstack(
            [centres[:, :2] - centres[:, 2:] / 2, centres[:, :2] + centres[:, 2:] / 2]
        )
        if logits.shape[1] > len(self.labels):
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            scores = (odds / odds.sum(axis=1, keepdims=True))[:, :-1]
            return boxes, scores.argmax(axis=1), scores.max(axis=1)
        queries, classes = np.indices(logits.shape).reshape(2, -1)
        return boxes[queries], classes, (1 + np.tanh(logits.ravel() / 2)) / 2

    def upright_size(self, item: Any) -> tuple[int, ...]:
        image = item if isinstance(item, Image.Image) else Image.open(item)
        is_turned = image.getexif().get(0x0112) in (5, 6, 7, 8)
        return image.size[::-1] if is_turned else image.size


def for_head(head: Head, request: ModelRequest) -> Detector | None:
    if not head.architecture.endswith("ForObjectDetection"):
        return None
    processor = head.processor and _processors.stored(head.processor)
    return Detector(processor, list(head.labels), MAX_BOXES)


def free_shape(head: Head) -> FreeShape | None:
    squashes = head.processor and dict(head.processor.size).get("height")
    return None if squashes else FreeShape(("height", "width"), {})


def read(reading: Reading) -> TaskData | None:
    if not (found := _annotations(reading)):
        return None
    file, coco = found
    images, notes = _Images(reading.data.path, file), []
    try:
        labels = _labels(coco["categories"], reading.pipeline.labels, reading.label_map, file)
        paths = {each["id"]: images.find(each["file_name"]) for each in coco["images"]}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is not in COCO's layout ({one_line(error)}); give each of its `images` an id "
            "and a file_name, and each of its `categories` an id and a name"
        ) from error
    boxes: dict[Any, list[dict[str, Any]]] = {key: [] for key in paths}
    for number, each in enumerate(coco["annotations"], 1):
        try:
            left, top, width, height = np.asarray_chkfinite([*map(float, each["bbox"])]).tolist()
            own, label = boxes[each["image_id"]], labels[each["category_id"]]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{file}, annotation {number}, is not a box ({one_line(error)}); give it a listed "
                "image_id and category_id, and a bbox of [left, top, width, height]"
            ) from error
        if label is not None:
            corners = [left, top, left + width, top + height]
            own.append({"label": label, "box": corners, "crowd": each.get("iscrowd") in (1, "1")})
    if reading.data.path != file:
        notes.append(f"The boxes are read from {file.name}.")
    truths = list(boxes.values()) if any(boxes.values()) else None
    return TaskData(items=list(paths.values()), truths=truths, notes=notes)


def _annotations(reading: Reading) -> tuple[Path, dict[str, Any]] | None:
    """Finds the file of annotations, which is the data itself or lies in its folder."""
    root = reading.data.path
    files = sorted(files_under(root)) if root.is_dir() else [root]
    files = [each for each in files if suffix_of(each) == ".json"]
    # COCO's own download has captions and key points beside its boxes, and a training split.
    for word in ("instances", "val", "test"):
        files = [each for each in files if word in str(each.relative_to(root)).lower()] or files
    found = []
    for file in files:
        with open_text(file, reading.data.encoding) as opened:
            text = opened.read()
        if '"annotations"' in text and '"images"' in text:
            try:
                found.append((file, json.loads(text)))
            except (ValueError, RecursionError) as error:
                raise InputError(f"cannot read {file} as JSON ({error}); save it again") from error
    if len(found) > 1:
        raise InputError(f"{root} has boxes in {found[0][0]} and {found[1][0]}; give one as --data")
    return found[0] if found else None


class _Images:
    """Finds an image beside its annotations, or in another folder of the dataset."""

    def __init__(self, root: Path, annotations: Path) -> None:
        self._folder = annotations.parent
        above = self._folder.parent if self._folder.name.lower() == "annotations" else self._folder
        self._root = root if root.is_dir() else above
        self._by_name: dict[str, list[Path]] | None = None

    def find(self, name: str) -> Path:
        if (path := self._folder / name.replace("\\", "/")).exists():
            return path
        if self._by_name is None:
            self._by_name = {}
            for file in files_under(self._root):
                self._by_name.setdefault(file.name.lower(), []).append(file)
        if len(found := self._by_name.get(path.name.lower(), [])) > 1:
            raise InputError(
                f"{name} could be {found[0]} or {found[1]}; write its path from {self._folder}"
            )
        return found[0] if found else path


def _labels(
    categories: Sequence[Any], known: Sequence[str], label_map: Mapping[str, str], file: Path
) -> dict[Any, str | None]:
    """Maps each category's id to the model's label, by name, or by id for `LABEL_0` and so on."""
    ordered = sorted(categories, key=lambda each: each["id"])
    names = [str(each["name"]) for each in ordered]
    same = sum(a.casefold() == b.casefold() for a, b in zip(names, known, strict=False))
    # Some models have all of COCO's classes in their order, but a few under other names.
    if len(names) == len(known) and 2 * same > len(known) and not label_map:
        if {name.casefold() for name in names} != {name.casefold() for name in known}:
            names = list(map(str, range(len(known))))
    elif known[0] == "LABEL_0" and not label_map:
        names = [str(each["id"]) for each in ordered]
    indices = class_indices(names, [[name] for name in known], str(file), label_map)
    pairs = zip(ordered, indices, strict=True)
    return {each["id"]: None if index is None else known[index] for each, index in pairs}


TASK = TaskType(
    name="detection",
    metrics=(TaskMetric(name="map", title="mAP", tally=mean_average_precision),),
    for_head=for_head,
    read=read,
    free_shape=free_shape,
    helpers=(as_rgb, restored),
    outputs_read=2,
    imports=f"{_processors.IMPORTS}from PIL import Image, ImageOps\n",
)
