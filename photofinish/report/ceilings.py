"""Finds shares of a measured ceiling that pass 100%, and says why they cannot be trusted."""

from collections.abc import Iterable

from photofinish.report.text import listed
from photofinish.results.schema import Row

WHY_UNTRUSTED = (
    "either the device ran slower while its ceiling was measured, or a cache or a faster "
    "algorithm saves work that was counted"
)


def past_compute_ceiling(row: Row) -> dict[str, float]:
    """Returns the row's shares of the compute ceiling that pass 100%, by name."""
    needed = row.work.compute_ms / row.latency_ms.median if row.work and row.latency_ms else None
    prefill = row.ceilings.prefill_share if row.ceilings else None
    return _past({"MFU": row.mfu, "time for arithmetic": needed, "prefill share": prefill})


def past_bandwidth_ceiling(row: Row) -> dict[str, float]:
    """Returns the row's shares of the bandwidth ceiling that pass 100%, by name."""
    shares = {"decode share": row.ceilings.decode_share if row.ceilings else None}
    # Traffic is counted for an eager step, and a compiler saves some of it.
    if row.work and row.latency_ms and not row.params.get("compile"):
        shares["time for memory traffic"] = row.work.memory_ms / row.latency_ms.median
    return _past(shares)


def untrusted(rows: Iterable[Row]) -> str | None:
    """Returns one sentence on the rows' shares that pass 100%, if there are any."""
    found = []
    for row in rows:
        if shares := past_compute_ceiling(row) | past_bandwidth_ceiling(row):
            figures = listed(f"{name} {share:.1%}" for name, share in shares.items())
            found.append(f"{row.name} at {row.group_label} has {figures}")
    if not found:
        return None
    return (
        f"A share above 100% of a ceiling cannot be trusted ({'; '.join(found)}), "
        f"since {WHY_UNTRUSTED}."
    )


def _past(shares: dict[str, float | None]) -> dict[str, float]:
    return {name: share for name, share in shares.items() if share and share > 1}
