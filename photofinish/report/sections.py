"""Arranges rows into sections, one for each model, machine and setting, and those into groups."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from photofinish.results import ranking
from photofinish.results.intervals import with_quality_intervals
from photofinish.results.schema import Final, Limits, Machine, Quality, Results, Row, Score, Search

# Stored figures are rounded, so those that agree can differ by this share.
ROUNDING = 0.002


@dataclass(frozen=True)
class Criterion:
    """The figure that a section's rows are judged by. `metric` is its name, if it is a metric."""

    title: str
    value: Callable[[Quality], float | None]
    higher_is_better: bool = True
    metric: str | None = None


COSINE = Criterion("cosine similarity", lambda quality: quality.cosine)
AGREEMENT = Criterion("agreement", lambda quality: quality.agreement)
OUTPUT_ERROR = Criterion("output error", lambda quality: quality.output_error, False)


@dataclass(frozen=True)
class RowGroup:
    """The rows of one device and batch size. `leaders` has the winner first, then any ties.

    `unchecked` says why the winner's quality was not checked, if it was not. `device_baselines`
    holds the section's baselines on the group's device, at every batch size.
    """

    rows: list[Row]
    leaders: list[Row]
    finals: list[Final]
    unchecked: str | None = None
    device_baselines: Sequence[Row] = ()

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rows if row.is_baseline), None)

    @property
    def has_speedups(self) -> bool:
        """Whether any row was timed against the baseline."""
        return any(row.speedup and not row.is_baseline for row in self.rows)

    @property
    def shares_rounds(self) -> bool:
        """Whether each speed-up is the ratio of the baseline's time for a sample to the row's.

        That holds where all rows were timed in the same rounds, which older files' rows were not.
        """
        baseline = self.baseline
        if not (baseline and baseline.latency_ms):
            return True
        sample_ms = baseline.latency_ms.median / baseline.samples
        return all(
            math.isclose(
                row.speedup.value * row.latency_ms.median / row.samples, sample_ms, rel_tol=ROUNDING
            )
            for row in self.rows
            if row.speedup and row.latency_ms
        )


@dataclass(frozen=True)
class Section:
    """The rows of one model, machine and setting, which a report shows under one heading.

    `source` names the result file. `prices` maps a device, or words of its hardware's name, to
    the price of an hour. `requests` holds the options of the file's runs, by `Row.request`.
    """

    model: str
    machine: Machine
    limits: Limits
    groups: list[RowGroup]
    searches: list[Search]
    source: str
    prices: Mapping[str, float]
    one_of_several_machines: bool = False
    requests: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @functools.cached_property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    @functools.cached_property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(group.rows[0].device for group in self.groups))

    @property
    def scenario(self) -> str:
        return self.groups[0].rows[0].scenario

    @functools.cached_property
    def labels(self) -> list[str]:
        """The distinct labels of the rows, starting with the rows that ran."""
        return list(
            dict.fromkeys(map(self.label, sorted(self.rows, key=lambda r: not r.latency_ms)))
        )

    @property
    def setting(self) -> str:
        machine = f"machine {self.rows[0].machine}" if self.one_of_several_machines else ""
        return ", ".join(filter(None, [self.rows[0].setting, machine]))

    @property
    def name(self) -> str:
        return f"{self.model} ({self.setting})" if self.setting else self.model

    @property
    def random_weights(self) -> bool:
        return self.rows[0].random_weights

    @property
    def from_older_log(self) -> bool:
        return self.rows[0].from_older_log

    @property
    def has_intervals(self) -> bool:
        """Whether speed-ups have intervals, which takes more than one round."""
        timed = (row.latency_ms for row in self.rows if row.latency_ms)
        return not self.from_older_log and any(len(each.rounds) != 1 for each in timed)

    @property
    def unreadable(self) -> tuple[int, list[str]] | None:
        match self.groups[0].rows[0].params.get("unreadable"):
            case {"count": int(count), "named": list(named)}:
                return count, named
        return None

    @functools.cached_property
    def metrics(self) -> dict[str, Score]:
        """One score of each metric that the rows have, by name. The deciding metric comes first."""
        found: dict[str, Score] = {}
        for row in sorted(self.rows, key=lambda row: row.status != "ok"):
            if quality := row.quality:
                scores = quality.scores
                for name in sorted(scores, key=lambda name: name != quality.deciding_name):
                    found.setdefault(name, scores[name])
        return found

    @functools.cached_property
    def criterion(self) -> Criterion:
        """The figure that the rows are judged by. A row has a `cosine` only where that decides."""
        if self.random_weights:
            return OUTPUT_ERROR
        qualities = [row.quality for row in self.rows if row.quality]
        for each in (COSINE, *map(self.metric_criterion, self.metrics), AGREEMENT):
            if any(each.value(quality) is not None for quality in qualities):
                return each
        return OUTPUT_ERROR

    def metric_criterion(self, name: str) -> Criterion:
        def value(quality: Quality) -> float | None:
            return score.value if (score := quality.scores.get(name)) else None

        return Criterion(self.metrics[name].title, value, self.metrics[name].higher_is_better, name)

    def hardware(self, device: str) -> str:
        if self.rows[0].is_estimate and device != "cpu":
            named = (row.estimate.gpu for row in self.rows if row.estimate and row.estimate.gpu)
            return next(named, "gpu").upper()
        return self.machine.cpu if device == "cpu" else self.machine.gpu or device

    def price_keys(self, device: str) -> list[str]:
        """Returns the keys of `prices` that apply to the device, the most specific first."""
        if not self.prices:
            return []
        kinds, name = ("", device.partition(":")[0], device), self.hardware(device).casefold()
        words = (key for key in self.prices if key not in ("", "cpu", "cuda"))
        named = [key for key in words if re.search(rf"(?<!\w){re.escape(key)}(?!\w)", name)]
        return sorted(named, key=len, reverse=True) + [k for k in kinds[::-1] if k in self.prices]

    def cost_per_million(self, row: Row) -> float | None:
        """Returns the cost of a million samples, or of a million new tokens if the row has any."""
        keys, rate = self.price_keys(row.device), (row.throughput or 0) * row.units_per_sample
        return self._price(row, keys[0]) / rate * 1e6 if keys and rate else None

    def cost_per_epoch(self, row: Row) -> float | None:
        keys = self.price_keys(row.device)
        return self._price(row, keys[0]) * row.epoch_s if keys and row.epoch_s else None

    def _price(self, row: Row, key: str) -> float:
        """Returns the price of one second on all of the row's GPUs, or on all of its CPU hosts."""
        hosts = len({rank.host for rank in row.scaling.ranks}) if row.scaling else 1
        return self.prices[key] / 3600 * (hosts if row.device == "cpu" else row.processes)

    def label(self, row: Row) -> str:
        return f"{row.name} ({row.device})" if len(self.devices) > 1 else row.name

    def why_unsound(self, row: Row) -> str | None:
        return ranking.why_unsound(row, self.limits)

    def why_unchecked(self, row: Row) -> str | None:
        return ranking.why_unchecked(row, self.limits)

    def state(self, row: Row) -> ranking.State:
        return ranking.state_of(row, self.limits)

    @functools.cached_property
    def checked(self) -> bool:
        """Whether every row that can win is sound."""
        return not any(map(self.why_unchecked, self.rows))


def sections(
    results: Results, source: str = "", prices: Mapping[str, float] | None = None
) -> list[Section]:
    grouped: dict[tuple[str, str, str], dict[tuple[str, int, str], list[Row]]] = defaultdict(dict)
    for row in map(with_quality_intervals, results.rows):
        groups = grouped[row.model, row.machine, row.setting]
        groups.setdefault((row.device, row.batch_size, row.group_label), []).append(row)
    finals = defaultdict(list)
    for number, final in enumerate(results.finals):
        finals[final.first].append(number)
    several = len({machine for _, machine, _ in grouped}) > 1
    return [
        Section(
            model,
            results.machines[machine],
            results.limits,
            _linked([_group(groups[k], finals, results) for k in sorted(groups, key=_gpu_first)]),
            [s for s in results.searches if (s.model, s.setting) == (model, setting) and s.probes],
            source,
            prices or _recorded_prices(next(iter(groups.values()))[0], results),
            several,
            results.requests,
        )
        for (model, machine, setting), groups in grouped.items()
    ]


def own_option(row: Row, requests: Mapping[str, Mapping[str, Any]], name: str) -> Any:
    """Returns the value that the row's command gave to an option of its own scenario, if any."""
    own = requests.get(str(row.request), {}).get("own_options")
    return own.get(name) if isinstance(own, dict) else None


def _recorded_prices(row: Row, results: Results) -> dict[str, float]:
    found = own_option(row, results.requests, "price_per_hour")
    prices = found.items() if isinstance(found, dict) else ()
    return {name: price for name, price in prices if isinstance(price, float)}


def _gpu_first(key: tuple[str, int, str]) -> tuple[bool, str, int]:
    return key[0] == "cpu", *key[:2]


def _group(rows: list[Row], numbers: Mapping[str, list[int]], results: Results) -> RowGroup:
    """Ranks a group. `numbers` maps a row's id to the indices of the finals that it is first in."""
    finals = [results.finals[each] for each in sorted(n for r in rows for n in numbers[r.id])]
    leaders = ranking.leaders(rows, finals, results.limits)
    unchecked = ranking.why_unchecked(leaders[0], results.limits) if leaders else None
    return RowGroup(rows, leaders, finals, unchecked)


def _linked(groups: list[RowGroup]) -> list[RowGroup]:
    """Gives each group the baselines of its device."""
    baselines = defaultdict(list)
    for baseline in filter(None, (group.baseline for group in groups)):
        baselines[baseline.device].append(baseline)
    return [replace(group, device_baselines=baselines[group.rows[0].device]) for group in groups]


def eligible_variant(found: Iterable[Section]) -> str:
    """Returns the words for a variant that can win, which say "sound" only if all such are."""
    return "sound variant" if all(each.checked for each in found) else "variant within the limits"
