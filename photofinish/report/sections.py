"""The rows of one model and one set of lengths, arranged as its tables need them."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from photofinish.results import ranking
from photofinish.results.intervals import with_quality_intervals
from photofinish.results.schema import Final, Limits, Machine, Results, Row, Search

LOWER_IS_BETTER = ("perplexity", "output error")
SCORES = {
    "perplexity": "perplexity",
    "cosine similarity": "cosine",
    "F1": "f1",
    "agreement": "agreement",
    "output error": "output_error",
}


@dataclass(frozen=True)
class RowGroup:
    """The rows of one device and batch size. `leaders` has the winner first, then any ties.

    `unchecked` says why the winner's quality was not checked, if it was not.
    """

    rows: list[Row]
    leaders: list[Row]
    finals: list[Final]
    unchecked: str | None = None

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rows if row.is_baseline), None)


@dataclass(frozen=True)
class Section:
    """`source` names the result file. `prices` are hourly, by device or words of its name."""

    model: str
    machine: Machine
    limits: Limits
    groups: list[RowGroup]
    searches: list[Search]
    source: str
    prices: Mapping[str, float]
    one_of_several_machines: bool = False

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
        """First those of rows that ran."""
        return list(
            dict.fromkeys(map(self.label, sorted(self.rows, key=lambda r: not r.latency_ms)))
        )

    @property
    def setting(self) -> str:
        machine = f"machine {self.rows[0].machine}" * self.one_of_several_machines
        return ", ".join(filter(None, [self.rows[0].setting, machine]))

    @property
    def name(self) -> str:
        return f"{self.model} ({self.setting})" if self.setting else self.model

    @property
    def random_weights(self) -> bool:
        return bool(self.groups[0].rows[0].params.get("random_weights"))

    @property
    def from_older_log(self) -> bool:
        return bool(self.groups[0].rows[0].params.get("older_log"))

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
    def score_kind(self) -> str:
        """What the rows are judged by."""
        qualities = [row.quality for row in self.rows if row.quality]
        kinds = (
            k for k, field in SCORES.items() for q in qualities if getattr(q, field) is not None
        )
        return "output error" if self.random_weights else next(kinds, "output error")

    def score(self, row: Row) -> float | None:
        return getattr(row.quality, SCORES[self.score_kind], None)

    def hardware(self, device: str) -> str:
        if self.rows[0].estimates and device != "cpu":
            named = (row.estimate.gpu for row in self.rows if row.estimate and row.estimate.gpu)
            return next(named, "gpu").upper()
        return self.machine.cpu if device == "cpu" else self.machine.gpu or device

    def price_keys(self, device: str) -> list[str]:
        """Those that apply to the device, the most particular first."""
        if not self.prices:
            return []
        kinds, name = ("", device.partition(":")[0], device), self.hardware(device).casefold()
        words = (key for key in self.prices if key not in ("", "cpu", "cuda"))
        named = [key for key in words if re.search(rf"(?<!\w){re.escape(key)}(?!\w)", name)]
        return sorted(named, key=len, reverse=True) + [k for k in kinds[::-1] if k in self.prices]

    def cost_per_million(self, row: Row) -> float | None:
        """Of inferences, or of new tokens."""
        keys, count = self.price_keys(row.device), row.params.get("new_tokens")
        rate = (row.throughput or 0) * (count if isinstance(count, int) and count < 2**32 else 1)
        return self._price(row, keys[0]) / rate * 1e6 if keys and rate else None

    def cost_per_epoch(self, row: Row) -> float | None:
        keys = self.price_keys(row.device)
        return self._price(row, keys[0]) * row.epoch_s if keys and row.epoch_s else None

    def _price(self, row: Row, key: str) -> float:
        """Of a second, on each of the row's GPUs or on each host whose CPU it uses."""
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
            [_group(groups[place], finals, results) for place in sorted(groups, key=_gpu_first)],
            [s for s in results.searches if (s.model, s.setting) == (model, setting) and s.probes],
            source,
            prices or {},
            several,
        )
        for (model, machine, setting), groups in grouped.items()
    ]


def _gpu_first(place: tuple[str, int, str]) -> tuple[bool, str, int]:
    return place[0] == "cpu", *place[:2]


def _group(rows: list[Row], numbers: Mapping[str, list[int]], results: Results) -> RowGroup:
    """`numbers` are the places of the finals in which each row is the first."""
    finals = [results.finals[each] for each in sorted(n for r in rows for n in numbers[r.id])]
    leaders = ranking.leaders(rows, finals, results.limits)
    unchecked = ranking.why_unchecked(leaders[0], results.limits) if leaders else None
    return RowGroup(rows, leaders, finals, unchecked)


def eligible_variant(found: Iterable[Section]) -> str:
    """Returns the words for a variant that can win, which say "sound" only if all such are."""
    return "sound variant" if all(each.checked for each in found) else "variant within the limits"
