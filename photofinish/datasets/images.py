"""Decodes image files as an image viewer would show them."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from photofinish.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"}
SUFFIXES |= {".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".jp2", ".tga"}
# Pillow cannot decode these formats. They still count as examples, so that each is reported as
# unreadable.
SUFFIXES |= {".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".svg"}
AUDIO_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif", ".m4a", ".sph"}
MAX_PIXELS = 100_000_000
# A very thin image would become huge when it is resized by its short side.
MAX_ASPECT = 1000


@dataclass(frozen=True)
class Encoded:
    """The bytes of an image file that is stored in a table."""

    name: str
    content: bytes


def decoded(item: Any) -> Any:
    """Decode an image's file, and return any other item as it is."""
    if isinstance(item, Path) and item.suffix.lower() in AUDIO_SUFFIXES:
        return item
    return read_image(item) if isinstance(item, Path | Encoded) else item


def read_image(file: Path | Encoded) -> Image.Image:
    name = file if isinstance(file, Path) else file.name
    try:
        with Image.open(file if isinstance(file, Path) else io.BytesIO(file.content)) as opened:
            # The size is known from the header, before any pixel is decoded.
            short, long = sorted(opened.size)
            if short * long > MAX_PIXELS or long > MAX_ASPECT * short:
                raise Image.DecompressionBombError
            return as_rgb(opened)
    except Image.DecompressionBombError:
        raise InputError(
            f"{name}: an image may have {MAX_PIXELS:,} pixels, with one side up to "
            f"{MAX_ASPECT:,} times the other; scale it down or crop it"
        ) from None
    except (OSError, ValueError, SyntaxError) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "not an image that Pillow reads" if unknown else getattr(error, "strerror", None)
        raise InputError(f"{name}: {cause or error}") from error


def as_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to upright 8-bit RGB, with white behind any transparent part."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # A 32-bit mode does not say which range is used, so take the smallest usual range that
        # fits.
        levels = np.asarray(image)
        ranges = {"F": (1, 255), "I": (255,)}.get(image.mode, ())
        top = next((each for each in ranges if levels.max() <= each), 65535)
        image = Image.fromarray((levels * (255 / top)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
