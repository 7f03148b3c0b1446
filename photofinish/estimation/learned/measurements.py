"""The file that holds one GPU's operator times, and the folders where such files are found."""

import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from photofinish.errors import InputError
from photofinish.storage.paths import gpus_folder, write_whole

SHIPPED = Path(__file__).with_name("measured")
FAMILIES = (
    *("product", "convolution", "depthwise", "attention", "norm"),
    *("reduction", "pooling", "elementwise", "optimizer"),
)
Positive = Annotated[float, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Gpu:
    """One GPU's data sheet.

    `memory_mb` is what nvidia-smi shows. `tflops` has the dense rates in FP32, TF32 and 16 bits.
    """

    memory_mb: Count
    capability: tuple[int, int]
    bandwidth_gb_s: Positive
    tflops: tuple[Positive, Positive, Positive]


class Timing(msgspec.Struct, array_like=True, frozen=True):
    """One operator's sizes and work, and the microseconds that the host and the GPU spend on it."""

    sizes: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
    flops: Count
    traffic_bytes: Count
    host_us: Positive
    device_us: Positive


class Series(msgspec.Struct, frozen=True):
    """The timings of operators that differ only in their sizes."""

    name: str
    family: str
    arithmetic: str
    layout: str
    timings: Annotated[list[Timing], msgspec.Meta(min_length=1)]


class Measurements(msgspec.Struct, kw_only=True, frozen=True):
    """`device` and `host` are the full names of the GPU and the CPU that were measured."""

    format: Literal[1] = 1
    device: str
    host: str
    torch: str
    data_sheet: Gpu
    transfer_gb_s: Positive
    series: list[Series]

    def __post_init__(self) -> None:
        if missing := set(FAMILIES) - {each.family for each in self.series}:
            raise ValueError(f"no {min(missing)} operator was timed")

    @property
    def launch_ms(self) -> float:
        """The host's usual time for one launch."""
        return statistics.median(t.host_us for each in self.series for t in each.timings) / 1e3


def files() -> dict[str, Path]:
    """Finds each measured GPU's file. The user's own replaces a shipped one of the same name."""
    folders = SHIPPED, gpus_folder()
    return {each.stem.lower(): each for f in folders for each in sorted(f.glob("*.json"))}


def read(path: Path) -> Measurements:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Measurements)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(
            f"{path} does not hold a GPU's measurements ({error}); delete it, or write it again "
            "with `photofinish measure-gpu --overwrite`"
        ) from None


def write(measurements: Measurements, path: Path) -> None:
    """Writes JSON with a line for each series and each timing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, re.sub(rb'(?={"name"|\[\[\d)', b"\n", msgspec.json.encode(measurements)))
