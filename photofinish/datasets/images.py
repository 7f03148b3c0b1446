"""Image folders: a folder per class, or plain images without labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from photofinish.datasets.source import Source
from photofinish.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"}
SCORED_SPLITS = ("val", "valid", "validation", "test")


def find_split(root: Path, names: Sequence[str]) -> Path | None:
    folders = {each.name.lower(): each for each in root.iterdir() if each.is_dir()}
    return next((folders[name] for name in names if name in folders), None)


def read_folder(root: Path, name: str) -> Source:
    loose = sorted(each for each in root.iterdir() if _is_image(each, root))
    by_class = [
        (file, folder.name)
        for folder in sorted(root.iterdir())
        if folder.is_dir()
        for file in sorted(folder.rglob("*"))
        if _is_image(file, root)
    ]
    if loose and by_class:
        raise InputError(
            f"{loose[0]} lies beside the class folders and so has no label; "
            "move it into its class's folder, or away"
        )
    if by_class:
        return Source(name, [file for file, _ in by_class], [label for _, label in by_class])
    if not loose:
        raise InputError(
            f"{root} holds no images; put them in a folder per class, "
            f"as {', '.join(sorted(SUFFIXES))} files"
        )
    return Source(name, loose, None)


def read_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, with white behind what is transparent."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path} ({error}); replace or remove it") from error


def _is_image(path: Path, root: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    return path.suffix.lower() in SUFFIXES and not hidden and not path.is_dir()
