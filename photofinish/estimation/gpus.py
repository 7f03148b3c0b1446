"""The GPUs that an estimate can name, with the figures from NVIDIA's data sheets."""

import re
from dataclasses import dataclass

from photofinish.errors import InputError
from photofinish.estimation.trace import Hardware
from photofinish.results.schema import MB

CONTEXT_MB = 640


@dataclass(frozen=True)
class Gpu:
    """One GPU's data sheet.

    `memory_mb` is what nvidia-smi shows. `tflops` has the dense rates in FP32, TF32 and 16 bits.
    """

    memory_mb: int
    capability: tuple[int, int]
    bandwidth_gb_s: float
    tflops: tuple[float, float, float]


GPUS = {
    "h100": Gpu(81559, (9, 0), 3350, (67, 495, 989)),
    "h200": Gpu(143771, (9, 0), 4800, (67, 495, 989)),
    "a100-40gb": Gpu(40960, (8, 0), 1555, (19.5, 156, 312)),
    "a100-80gb": Gpu(81920, (8, 0), 2039, (19.5, 156, 312)),
    "l40s": Gpu(46068, (8, 9), 864, (91.6, 183, 362)),
    "l4": Gpu(23034, (8, 9), 300, (30.3, 60, 121)),
    "a10": Gpu(23028, (8, 6), 600, (31.2, 62.5, 125)),
    "rtx4090": Gpu(24564, (8, 9), 1008, (82.6, 82.6, 165)),
    "t4": Gpu(15360, (7, 5), 320, (8.1, 8.1, 65)),
}
DEFAULT = "h100"


def find_gpu(name: str) -> str:
    """Finds a GPU's key in `GPUS`, ignoring letter case, spaces, hyphens and the maker's name."""
    wanted = re.sub("nvidia|geforce|tesla|[^a-z0-9]", "", name.lower())
    for known in GPUS:
        if known.replace("-", "") in (wanted, f"{wanted}gb"):
            return known
    raise InputError(
        f"there is no GPU {name!r}; choose from {', '.join(GPUS)}, or give --memory-gb instead"
    )


def on_gpu(capability: tuple[int, int], memory_mb: float | None) -> Hardware:
    """Describes a GPU, whose CUDA context takes part of its memory."""
    free = None if memory_mb is None else max(int((memory_mb - CONTEXT_MB) * MB), 0)
    return Hardware(kind="cuda", capability=capability, capacity_bytes=free)
