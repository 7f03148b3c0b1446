"""The rows of one model, arranged as its tables need them."""

from collections import defaultdict
from dataclasses import dataclass

from photofinish import ranking
from photofinish.results import Final, Limits, Machine, Results, Row


@dataclass(frozen=True)
class Heat:
    """The rows of one device and batch size. `leaders` has the winner first, then any ties."""

    rows: list[Row]
    leaders: list[Row]
    finals: list[Final]

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rows if row.is_baseline), None)


@dataclass(frozen=True)
class Section:
    model: str
    machine: Machine
    limits: Limits
    heats: list[Heat]

    @property
    def rows(self) -> list[Row]:
        return [row for heat in self.heats for row in heat.rows]

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(heat.rows[0].device for heat in self.heats))

    @property
    def random_weights(self) -> bool:
        return bool(self.heats[0].rows[0].params.get("random_weights"))

    def label(self, row: Row) -> str:
        return f"{row.name} ({row.device})" if len(self.devices) > 1 else row.name

    def why_unsound(self, row: Row) -> str | None:
        return ranking.why_unsound(row, self.limits)


def sections(results: Results) -> list[Section]:
    grouped: dict[tuple[str, str], dict[tuple[str, int], list[Row]]] = defaultdict(dict)
    for row in results.rows:
        grouped[row.model, row.machine].setdefault((row.device, row.batch_size), []).append(row)
    return [
        Section(
            model,
            results.machines[machine],
            results.limits,
            [_heat(heats[place], results) for place in sorted(heats, key=_gpu_first)],
        )
        for (model, machine), heats in grouped.items()
    ]


def _gpu_first(place: tuple[str, int]) -> tuple[bool, str, int]:
    return place[0] == "cpu", *place


def _heat(rows: list[Row], results: Results) -> Heat:
    ids = {row.id for row in rows}
    finals = [final for final in results.finals if final.first in ids]
    return Heat(rows, ranking.leaders(rows, finals, results.limits), finals)
