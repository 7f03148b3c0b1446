"""Predicts an operator's times from those of similar operators that were measured."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from photofinish.estimation.learned.measurements import Gpu, Series
from photofinish.estimation.roofline import kernel_ms

TREES = 48
# The trees' mean errs by about this share of the spread between them.
TREE_SPREAD_SHARE = 0.5
# Kernels depend on whether a size is a multiple of 2, 4 and so on, up to this.
MAX_ALIGNMENT = 128


class Kernel(NamedTuple):
    """The facts of an operator from which its times are predicted."""

    name: str
    family: str
    arithmetic: str
    layout: str
    sizes: tuple[int, ...]
    flops: int
    traffic_bytes: int

    def roofline_ms(self, gpu: Gpu) -> float:
        return kernel_ms(self, gpu, self.family == "attention")


class Prediction(NamedTuple):
    """`ratio` is the kernel's time over its roofline, and `spread` the deviation of its log."""

    ratio: float
    spread: float
    launch_ms: float


class KernelModel:
    """Randomized trees for one family of operators, fitted to each one's ratio to its roofline."""

    def __init__(self, series: Sequence[Series], gpu: Gpu) -> None:
        # Every run imports this module, and scikit-learn takes most of a second to import.
        from sklearn.ensemble import ExtraTreesRegressor
        from sklearn.feature_extraction import DictVectorizer

        self._gpu, self._vectorizer = gpu, DictVectorizer(sparse=False)
        timings = [timing for each in series for timing in each.timings]
        kernels = [
            Kernel(e.name, e.family, e.arithmetic, e.layout, t.sizes, t.flops, t.traffic_bytes)
            for e in series
            for t in e.timings
        ]
        rooflines_ms = np.array([each.roofline_ms(gpu) for each in kernels])
        log_ratios = np.log([each.device_us / 1e3 for each in timings] / rooflines_ms)
        features = self._vectorizer.fit_transform(list(map(self._features, kernels)))
        self._forest = ExtraTreesRegressor(TREES, random_state=0).fit(features, log_ratios)
        launches_ms: dict[str, list[float]] = collections.defaultdict(list)
        for each in series:
            launches_ms[each.name] += [timing.host_us / 1e3 for timing in each.timings]
        self._launch_ms = {name: float(np.median(times)) for name, times in launches_ms.items()}

    def predict(self, kernels: Sequence[Kernel]) -> list[Prediction]:
        features = self._vectorizer.transform(list(map(self._features, kernels)))
        by_tree = np.array([tree.predict(features) for tree in self._forest.estimators_])
        usual_ms = float(np.median(list(self._launch_ms.values())))
        return [
            Prediction(
                math.exp(own.mean()),
                TREE_SPREAD_SHARE * own.std(),
                self._launch_ms.get(kernel.name, usual_ms),
            )
            for kernel, own in zip(kernels, by_tree.T, strict=True)
        ]

    def _features(self, kernel: Kernel) -> dict[str, Any]:
        amounts = {
            "roofline": kernel.roofline_ms(self._gpu),
            "flops": kernel.flops + 1,
            "traffic": kernel.traffic_bytes + 1,
            "intensity": (kernel.flops + 1) / (kernel.traffic_bytes + 1),
            "bytes of an element": (kernel.traffic_bytes + 1) / (kernel.sizes[0] + 1),
        }
        for index, size in enumerate(kernel.sizes):
            amounts[f"size {index}"] = size + 1
            amounts[f"alignment {index}"] = math.gcd(size, MAX_ALIGNMENT)
        return {name: math.log2(amount) for name, amount in amounts.items()} | {
            "name": kernel.name.rstrip("_"),
            "backward": "backward" in kernel.name,
            "arithmetic": kernel.arithmetic,
            "16 bits": kernel.arithmetic.endswith("16"),
            "layout": kernel.layout.split(),
        }
