"""COCO's mean average precision, in a form that is quick to compute again on resampled images."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from photofinish.quality.bootstrap import MIN_RESAMPLES, Tally

RECALLS = np.linspace(0, 1, 101)


def mean_average_precision(answers: Sequence[Any], truths: Sequence[Any]) -> Tally:
    """Matches boxes with pycocotools, and averages precision over IoU 0.5 to 0.95 as it does.

    pycocotools' `accumulate` cannot count an image twice, as a bootstrap must, so it is not used.
    """
    by_category = defaultdict(list)
    for match in filter(None, _matches(answers, truths)):
        by_category[match["category_id"]].append(match)
    categories = [_Category(matches, len(truths)) for matches in by_category.values()]

    def of(drawn: np.ndarray) -> float:
        weights = np.bincount(drawn, minlength=len(truths))
        present = (each for each in categories if each.boxes @ weights)
        return float(np.mean([each.average_precision(weights) for each in present]))

    reads = [array for each in categories for array in (each.images, each.hits, each.misses)]
    return Tally(len(truths), of, resamples=MIN_RESAMPLES, reads=reads)


class _Category:
    """One category's detections by descending score, and whether each hits at each IoU."""

    def __init__(self, matches: Sequence[dict[str, Any]], images: int) -> None:
        self.boxes = np.zeros(images)
        for match in matches:
            self.boxes[match["image_id"]] = np.sum(match["gtIgnore"] == 0)
        order = np.argsort(-np.concatenate([m["dtScores"] for m in matches]), kind="stable")
        counts = [len(match["dtScores"]) for match in matches]
        self.images = np.repeat([match["image_id"] for match in matches], counts)[order]
        matched, ignored = (
            np.hstack([match[key] for match in matches])[:, order] > 0
            for key in ("dtMatches", "dtIgnore")
        )
        self.hits, self.misses = matched & ~ignored, ~matched & ~ignored

    def average_precision(self, weights: np.ndarray) -> float:
        hits, misses = (np.cumsum(e * weights[self.images], 1) for e in (self.hits, self.misses))
        # A recall that is never reached has a precision of zero.
        precision = np.pad(hits / np.maximum(hits + misses, 1), ((0, 0), (0, 1)))
        best_beyond = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        curves = zip(best_beyond, hits / (self.boxes @ weights), strict=True)
        return float(np.mean([best[recall.searchsorted(RECALLS)] for best, recall in curves]))


def _matches(answers: Sequence[Any], truths: Sequence[Any]) -> list[Any]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    labels = sorted({box["label"] for boxes in truths for box in boxes})
    categories = {label: index for index, label in enumerate(labels)}

    def dataset(images: Sequence[Any]) -> Any:
        boxes = [(i, box) for i, own in enumerate(images) for box in own]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in range(len(images))],
            "categories": [{"id": index} for index in categories.values()],
            "annotations": [
                _annotation(box) | {"id": n, "image_id": i, "category_id": categories[box["label"]]}
                for n, (i, box) in enumerate(boxes, 1)
                if box["label"] in categories
            ],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(dataset(truths), dataset(answers), "bbox")
        # Only the first range of areas, which holds all boxes, counts.
        del evaluation.params.areaRng[1:]
        evaluation.evaluate()
    return evaluation.evalImgs


def _annotation(box: dict[str, Any]) -> dict[str, Any]:
    left, top, right, bottom = box["box"]
    width, height = right - left, bottom - top
    return {
        "bbox": [left, top, width, height],
        "area": abs(width * height),
        "iscrowd": box.get("crowd", False),
        "score": box.get("score"),
    }
