"""Computes a generation row's figures from its calls' times and the gaps between its tokens."""

from dataclasses import replace

from photofinish.measure.jobs import Timed
from photofinish.results import stats
from photofinish.results.schema import MB, Row
from photofinish.scenarios.generation.specs import Lengths


def figures(row: Row, timed: Timed, baseline: Timed | None, *, lengths: Lengths) -> Row:
    """Adds the figures for prefill and decode to a row.

    The first new token belongs to prefill, and no prompt token ever counts as decoded.
    """
    if row.memory_mb:
        kv_mb = round(row.ran["kv_cache_bytes"] / MB, 3) or None
        row = replace(row, memory_mb=replace(row.memory_mb, kv_cache=kv_mb))
    if row.energy_j:
        row = replace(row, joules_per_token=stats.digits(row.energy_j / lengths.new_tokens, 3))
    if lengths.phase != "decode":
        row = _with_prefill(row, timed, lengths)
    return with_shares(_with_decode(row, timed, baseline) if lengths.new_tokens > 1 else row)


def with_shares(row: Row) -> Row:
    """Computes the shares of the row's ceilings that its prefill and decode reach."""
    if (ceilings := row.ceilings) is None:
        return row
    if row.ttft_ms and ceilings.tflops and (flops := row.ran["prefill_flops"]):
        share = flops / row.ttft_ms / 1e9 / ceilings.tflops
        ceilings = replace(ceilings, prefill_share=stats.digits(share, 3))
    if row.decode_tokens_per_s and (read := row.ran["bytes_per_step"]):
        share = read * row.decode_tokens_per_s / row.batch_size / 1e9 / ceilings.bandwidth_gb_s
        ceilings = replace(ceilings, decode_share=stats.digits(share, 3))
    return replace(row, ceilings=ceilings)


def _with_prefill(row: Row, timed: Timed, lengths: Lengths) -> Row:
    first_ms = stats.latency(
        [
            [call_ms - sum(gaps) for call_ms, gaps in zip(*each, strict=True)]
            for each in zip(timed.calls_ms, timed.gaps_ms, strict=True)
        ]
    )
    tokens = row.batch_size * lengths.prompt_tokens
    return replace(
        row,
        ttft_ms=first_ms.median,
        prefill_ms=first_ms,
        prefill_tokens_per_s=stats.digits(tokens * 1e3 / first_ms.median),
    )


def _with_decode(row: Row, timed: Timed, baseline: Timed | None) -> Row:
    means_ms = _means_ms(timed)
    mean_ms = stats.latency(means_ms).median
    speedup = stats.paired_speedup(_means_ms(baseline), means_ms) if baseline else None
    return replace(
        row,
        token_ms=stats.latency([[gap for gaps in each for gap in gaps] for each in timed.gaps_ms]),
        decode_tokens_per_s=stats.digits(row.batch_size * 1e3 / mean_ms),
        decode_speedup=speedup and stats.across_processes(speedup),
    )


def _means_ms(timed: Timed) -> list[list[float]]:
    """Returns each call's mean time for a token, round by round."""
    return [[sum(gaps) / len(gaps) for gaps in each] for each in timed.gaps_ms]
