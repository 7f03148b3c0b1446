"""Predicts the time of a traced step on a named GPU, with an interval."""

import collections
import math
from collections.abc import Iterable
from dataclasses import replace

from photofinish.estimation import gpus, roofline
from photofinish.estimation.learned import measurements
from photofinish.estimation.learned.kernel_model import Kernel, KernelModel, Prediction
from photofinish.estimation.trace import Operator, Trace
from photofinish.results.schema import Estimate

# The Python around a dispatch takes this share of a usual launch, and autograd makes a launch take
# this many times as long. Both were fitted to whole steps of seven models on an H100.
PYTHON_SHARE, AUTOGRAD_FACTOR = 0.4, 1.5
# These are the deviations of the log of a step's times that no single operator explains.
DEVICE_SPREAD, HOST_SPREAD, OTHER_GPU_SPREAD = 0.05, 0.15, 0.25
UNKNOWN_OPERATOR_SPREAD = 1.0
MAX_UNKNOWN_SHARE = 0.1
Z_95 = 1.96


class StepTimeModel:
    """Learns from the GPU's own measurements, or else scales those of the default GPU."""

    def __init__(self, gpu: str) -> None:
        files = measurements.files()
        self._name, self.data_sheet, self._is_scaled = gpu, gpus.data_sheet(gpu), gpu not in files
        self._measured = measurements.read(files[gpus.DEFAULT if self._is_scaled else gpu])
        self._known_names = {each.name.rstrip("_") for each in self._measured.series}
        self._python_ms = PYTHON_SHARE * self._measured.launch_ms
        self._families: dict[str, KernelModel] = {}

    def with_time(self, estimate: Estimate, trace: Trace) -> Estimate:
        predicted = self._predicted(map(_kernel, trace.operators))
        device_ms = {
            kernel: each.ratio * kernel.roofline_ms(self.data_sheet)
            for kernel, each in predicted.items()
        }
        shares = _shares(trace, device_ms)
        spread = self._device_spread(shares, predicted)
        factor = AUTOGRAD_FACTOR if "backward" in trace.spans else 1
        transfer_ms = trace.transfer_bytes / self._measured.transfer_gb_s / 1e6

        def step_ms(deviations: float) -> float:
            def cost(operator: Operator) -> roofline.Cost:
                kernel = _kernel(operator)
                python_ms = self._python_ms * operator.dispatches
                host_ms = factor * predicted[kernel].launch_ms + python_ms
                return roofline.Cost(
                    host_ms * math.exp(deviations * HOST_SPREAD),
                    device_ms[kernel] * math.exp(deviations * spread),
                )

            return roofline.step_ms(trace, cost, transfer_ms)

        return replace(
            estimate,
            learned_ms=step_ms(0),
            learned_low_ms=step_ms(-Z_95),
            learned_high_ms=step_ms(Z_95),
            learned_from=self._measured.device,
            learned_guessed=self._why_guessed(shares),
        )

    def _predicted(self, kernels: Iterable[Kernel]) -> dict[Kernel, Prediction]:
        by_family = collections.defaultdict(list)
        for each in dict.fromkeys(kernels):
            by_family[each.family].append(each)
        found: dict[Kernel, Prediction] = {}
        for family, own in by_family.items():
            if family not in self._families:
                series = [each for each in self._measured.series if each.family == family]
                self._families[family] = KernelModel(series, self._measured.data_sheet)
            found |= zip(own, self._families[family].predict(own), strict=True)
        return found

    def _device_spread(
        self, shares: dict[Kernel, float], predicted: dict[Kernel, Prediction]
    ) -> float:
        """Takes the errors of operators with one name to add up, and others to be independent."""
        by_name: dict[str, float] = collections.defaultdict(float)
        for kernel, share in shares.items():
            spread = predicted[kernel].spread if self._knows(kernel) else UNKNOWN_OPERATOR_SPREAD
            by_name[kernel.name] += share * spread
        other_gpu = OTHER_GPU_SPREAD if self._is_scaled else 0
        return math.hypot(*by_name.values(), DEVICE_SPREAD, other_gpu)

    def _why_guessed(self, shares: dict[Kernel, float]) -> str | None:
        if self._is_scaled:
            return (
                f"the {self._name.upper()} has not been measured, so the times of the "
                f"{gpus.DEFAULT.upper()} are scaled by the two data sheets; "
                "the command measure-gpu measures one"
            )
        unknown = {kernel: share for kernel, share in shares.items() if not self._knows(kernel)}
        if sum(unknown.values()) > MAX_UNKNOWN_SHARE:
            name = max(unknown, key=unknown.__getitem__).name
            return f"much of the step is in operators that have not been measured, such as {name}"
        return None

    def _knows(self, kernel: Kernel) -> bool:
        return kernel.name.rstrip("_") in self._known_names


def _kernel(operator: Operator) -> Kernel:
    family, layout, sizes = operator.signature
    work = operator.flops, operator.traffic_bytes
    return Kernel(operator.name, family, operator.arithmetic, layout, sizes, *work)


def _shares(trace: Trace, device_ms: dict[Kernel, float]) -> dict[Kernel, float]:
    """Returns each kernel's share of the time that the device is busy."""
    totals_ms: dict[Kernel, float] = collections.defaultdict(float)
    for each in trace.operators:
        totals_ms[_kernel(each)] += trace.repeats.get(each.phase, 1) * device_ms[_kernel(each)]
    busy_ms = sum(totals_ms.values()) or 1
    return {kernel: total_ms / busy_ms for kernel, total_ms in totals_ms.items()}
