"""Makes the rows of the capacity scenario from those of the first stage."""

from dataclasses import replace

from photofinish.measure.jobs import planned_row
from photofinish.results import stats
from photofinish.results.schema import Capacity, Latency, Row, Speedup
from photofinish.scenarios.capacity.settings import Goal, Setting
from photofinish.storage.cache import digest

SCENARIO = "capacity"


def planned(source: Row, setting: Setting, goal: Goal, request_id: str | None) -> Row:
    """Makes the row that serves `source` in this setting. It is its own baseline at first."""
    own = {
        "max_p99_ms": goal.max_p99_ms,
        "processing": "outside" if goal.model_only else "inside",
        "instances": setting.instances,
        "threads": setting.threads,
        "max_wait_ms": float(setting.max_wait_ms),
    }
    row_id = digest(SCENARIO, source.id, own)
    return planned_row(
        None,
        id=row_id,
        baseline_id=row_id,
        based_on=source.id,
        params=source.params | {"include_transfers": source.device != "cpu"} | own,
        scenario=SCENARIO,
        model=source.model,
        backend=source.backend,
        device=source.device,
        batch_size=source.batch_size,
        request=request_id,
        quality=source.quality,
        artifact_mb=source.artifact_mb,
        ran=source.ran | {"threads": setting.threads},
        warnings=source.warnings,
        waited_share=source.waited_share,
    )


def setting_of(row: Row) -> Setting:
    own = {key: row.params[key] for key in ("instances", "threads", "max_wait_ms")}
    return Setting(batch_size=row.batch_size, **own)


def with_capacity(row: Row, capacity: Capacity) -> Row:
    trial = capacity.trial
    latency = Latency(median=trial.median_ms, p95=trial.p95_ms, p99=trial.p99_ms)
    rate = capacity.value
    return replace(row, capacity=capacity, requests_per_s=rate, throughput=rate, latency_ms=latency)


def without_capacity(row: Row, unloaded_ms: list[float]) -> Row:
    """Records the unloaded latency of a row that misses the limit at every rate."""
    latency = replace(stats.latency([unloaded_ms]), rounds=[])
    return replace(row, requests_per_s=0, latency_ms=latency)


def with_speedup(row: Row, baseline: Row) -> Row:
    """Adds the ratio of the row's capacity to the baseline's, if both have one."""
    if not ((ours := row.capacity) and (theirs := baseline.capacity)):
        return row
    if row.is_baseline:
        return replace(row, speedup=Speedup(value=1, low=1, high=1))
    return replace(row, speedup=Speedup(**vars(stats.ratio_of(ours, theirs)), paired=False))
