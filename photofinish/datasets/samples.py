"""Seeded, unlabelled examples for a model that is given no data."""

import importlib.util
import random
from pathlib import Path

import numpy as np
from PIL import Image

from photofinish.interfaces import Examples, Task

SUBJECTS = ("The plot", "The acting", "Its score", "The last hour", "Every scene", "The dialogue")
VERDICTS = (
    "is a joy from start to finish",
    "drags on and never recovers",
    "left me cold",
    "is warm, funny and beautifully judged",
    "feels lazy and borrowed",
    "stayed with me for days",
    "is neither here nor there",
    "deserves every prize going",
    "made me want my money back",
)
OPENINGS = ("", "To my surprise, ", "Sadly, ", "As expected, ", "For all its ambition, ")
NAMES = {
    "image": "crops of two sample photographs",
    "text": "generated reviews",
    "tensor": "random tensors",
}


def examples(task: Task, count: int, seed: int) -> Examples:
    rng = random.Random(seed)
    if task == "image":
        photos = _photographs()
        crops = [_crop(photos[index % len(photos)], rng) for index in range(count)]
        return Examples(name=NAMES[task], items=crops)
    if task == "text":
        return Examples(name=NAMES[task], items=[_review(rng) for _ in range(count)])
    return Examples(name=NAMES[task], items=[rng.getrandbits(31) for _ in range(count)])


def probes(task: Task, free_length: bool = False) -> list[str]:
    """Return a very short and a long text, or nothing for a task other than text.

    These are checked but never scored, so that every graph meets both padded and unpadded inputs.
    Where the length is free, the long one has about 120 tokens, since it sets a batch's size.
    """
    return ["Fine.", "It goes on and on. " * (20 if free_length else 500)] if task == "text" else []


def _photographs() -> list[Image.Image]:
    """Read scikit-learn's sample images from its folder, since importing it takes a second."""
    package = importlib.util.find_spec("sklearn")
    folder = Path(str(package and package.origin)).parent / "datasets/images"
    arrays = (np.asarray(Image.open(folder / name)) for name in ("china.jpg", "flower.jpg"))
    # Going through arrays drops the files' metadata, which would be hashed with the examples.
    return [Image.fromarray(array) for array in arrays]


def _crop(photo: Image.Image, rng: random.Random) -> Image.Image:
    side = rng.randint(min(photo.size) // 3, min(photo.size))
    left, top = (rng.randint(0, length - side) for length in photo.size)
    crop = photo.crop((left, top, left + side, top + side))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else crop


def _review(rng: random.Random) -> str:
    sentences = (
        f"{rng.choice(OPENINGS)}{rng.choice(SUBJECTS)} {rng.choice(VERDICTS)}.".capitalize()
        for _ in range(rng.randint(1, 10))
    )
    return " ".join(sentences)
