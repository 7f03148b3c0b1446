"""Finds the groups whose baseline leaves the GPU waiting for the host to launch kernels.

Such a baseline's time is mostly the host CPU's, so a speed-up over it changes from host to host.
"""

from photofinish.report.sections import RowGroup, Section
from photofinish.results.schema import Row

MARK = "‡"
MEANING = (
    f"{MARK} The baseline waits for the CPU to launch GPU work, so go by the ms: speed-ups vary "
    "by host."
)
# A GPU that is busy for less of the time, or that reaches less of its ceilings, is kept waiting.
MIN_BUSY, MIN_CEILING_SHARE = 0.8, 0.25
# A time is flat if a batch of at least `MIN_GROWTH` times the size takes at most `MAX_FLAT` of it.
MIN_GROWTH, MAX_FLAT = 4, 1.25


def launch_bound(group: RowGroup) -> bool:
    """Tells whether the group's eager baseline on a GPU is bound by the host's kernel launches.

    The baseline's diagnosis decides. Without one, the first figure that the rows have does: the
    GPU's use, the share of its ceilings, or else what a CUDA graph and a larger batch change.
    """
    baseline = group.baseline
    if not (baseline and baseline.latency_ms) or baseline.device == "cpu":
        return False
    if not (baseline.backend.startswith("eager") or baseline.from_older_log):
        return False
    if baseline.diagnosis:
        return baseline.diagnosis.bound == "launch"
    if (busy := baseline.typical("utilization")) is not None:
        return busy < MIN_BUSY
    ceilings = baseline.ceilings
    if share := ceilings and (ceilings.decode_share or ceilings.prefill_share):
        return share < MIN_CEILING_SHARE
    if _saved_by_a_graph_ms(group) > baseline.latency_ms.median / 2:
        return True
    return any(_is_flat(baseline, other) for other in group.device_baselines)


def marked_rows(section: Section) -> set[str]:
    """Returns the ids of the rows whose speed-ups get the mark. A lone baseline needs none."""
    compared = (group for group in section.groups if group.has_speedups)
    return {row.id for group in compared if launch_bound(group) for row in group.rows}


def _saved_by_a_graph_ms(group: RowGroup) -> float:
    """Returns the most time that an eager variant saves when its kernels are launched at once."""
    times_ms = {row.name: row.latency_ms.median for row in group.rows if row.latency_ms}
    pairs = (
        (times_ms.get(name.replace("cudagraph", "eager", 1)), ms) for name, ms in times_ms.items()
    )
    return max((eager_ms - ms for eager_ms, ms in pairs if eager_ms), default=0.0)


def _is_flat(one: Row, other: Row) -> bool:
    small, large = sorted((one, other), key=lambda row: row.batch_size)
    if not (small.latency_ms and large.latency_ms):
        return False
    grown = large.batch_size >= MIN_GROWTH * small.batch_size
    return grown and large.latency_ms.median <= MAX_FLAT * small.latency_ms.median
