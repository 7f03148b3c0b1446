"""Checks `--input-shape` against the shape that an image model takes."""

from collections.abc import Sequence

from photofinish import InputError, ModelRequest


def image_shape(request: ModelRequest, usual: Sequence[int], fixed: bool) -> tuple[int, ...]:
    shape = request.input_shape or tuple(usual)
    if len(shape) != 3 or shape[0] != usual[0] or (fixed and shape != tuple(usual)):
        takes = ",".join(map(str, usual)) if fixed else f"{usual[0]},HEIGHT,WIDTH"
        raise InputError(f"{request.name} takes --input-shape {takes}; correct it or leave it out")
    return shape


def detector_edges(request: ModelRequest) -> tuple[int, int] | None:
    """Return the shortest and the longest edge that `--image-size` means for a detector."""
    return (request.image_size[0], request.image_size[0] * 5 // 3) if request.image_size else None
