"""The GPUs that an estimate can name, from NVIDIA's data sheets or the user's measurements."""

import re

from photofinish.errors import InputError
from photofinish.estimation.learned import measurements
from photofinish.estimation.learned.measurements import Gpu
from photofinish.estimation.trace import Hardware
from photofinish.results.schema import MB

CONTEXT_MB = 640


DATA_SHEETS = {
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
    """Finds a GPU's key, ignoring letter case, spaces, hyphens and the maker's name."""
    wanted, names = short_name(name).replace("-", ""), known_names()
    for known in names:
        if known.replace("-", "") in (wanted, f"{wanted}gb"):
            return known
    raise InputError(
        f"there is no GPU {name!r}; choose from {', '.join(names)}, give --memory-gb instead, or "
        "run `photofinish measure-gpu` on that GPU"
    )


def like(full_name: str) -> str:
    """Finds the key of a GPU that is present, or of another of its model, or else the default."""
    names = known_names()
    wanted = (short_name(full_name), *full_name.lower().split())
    return next((each for each in wanted if each in names), DEFAULT)


def known_names() -> list[str]:
    return list(DATA_SHEETS | measurements.files())


def short_name(full_name: str) -> str:
    """Turns a name as the driver gives it into a key, such as `rtx-4080` or `h100-pcie`."""
    words = re.findall(
        "[a-z0-9]+", re.sub("nvidia|geforce|tesla|sxm.?|80gb hbm3", "", full_name.lower())
    )
    name = "-".join(words)
    return next((key for key in DATA_SHEETS if key == name.replace("-", "")), name)


def data_sheet(name: str) -> Gpu:
    return DATA_SHEETS.get(name) or measurements.read(measurements.files()[name]).data_sheet


def on_gpu(capability: tuple[int, int], memory_mb: float | None) -> Hardware:
    """Describes a GPU, whose CUDA context takes part of its memory."""
    free = None if memory_mb is None else max(int((memory_mb - CONTEXT_MB) * MB), 0)
    return Hardware(kind="cuda", capability=capability, capacity_bytes=free)
