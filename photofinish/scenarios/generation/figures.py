"""Computes a generation row's figures from its calls' times and the gaps between its tokens."""

from dataclasses import replace
from typing import NamedTuple

from photofinish.measure.jobs import Timed
from photofinish.results import stats
from photofinish.results.schema import MB, Latency, Row, Sample
from photofinish.scenarios.generation.lengths import Lengths


class EveryRequest(NamedTuple):
    """The times of one pass over the user's prompts, and the tokens in those prompts."""

    timed: Timed
    prompt_tokens: int


def figures(row: Row, timed: Timed, baseline: Timed | None, *, lengths: Lengths) -> Row:
    """Adds the figures for prefill and decode to a row.

    The first new token belongs to prefill, and no prompt token ever counts as decoded.
    """
    if sample := row.ran.get("sample"):
        ran = {key: value for key, value in row.ran.items() if key != "sample"}
        row = replace(row, sample=Sample(**sample), ran=ran)
    if row.memory_mb:
        kv_mb = round(row.ran["kv_cache_bytes"] / MB, 3) or None
        row = replace(row, memory_mb=replace(row.memory_mb, kv_cache=kv_mb))
    if row.energy_j:
        row = replace(row, joules_per_token=stats.digits(row.energy_j / lengths.new_tokens, 3))
    if lengths.phase != "decode":
        row = _with_prefill(row, timed, lengths)
    if lengths.new_tokens > 1:
        row = _with_decode(row, timed, baseline)
    return with_shares(_over_requests(row, timed.extra) if timed.extra else row)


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
    first_ms = stats.latency(_first_tokens_ms(timed))
    rate = stats.digits(row.batch_size * lengths.prompt_tokens * 1e3 / first_ms.median)
    rate_is_known = "prompts" not in row.params
    return replace(
        row,
        ttft_ms=first_ms.median,
        prefill_ms=first_ms,
        prefill_tokens_per_s=rate if rate_is_known else None,
    )


def _over_requests(row: Row, every: EveryRequest) -> Row:
    """Takes the medians and percentiles from the pass over all requests.

    That pass is a census, so a percentile needs only one request beyond it. The rounds' samples
    stay, since `compare` tests those.
    """

    def over(samples_ms: list[list[float]], rounds: Latency) -> Latency:
        return replace(stats.latency(samples_ms, tail_samples=1), rounds=rounds.rounds)

    first_ms = _first_tokens_ms(every.timed)
    assert row.prefill_ms is not None
    return replace(
        row,
        ttft_ms=(prefill_ms := over(first_ms, row.prefill_ms)).median,
        prefill_ms=prefill_ms,
        prefill_tokens_per_s=stats.digits(every.prompt_tokens * 1e3 / sum(first_ms[0])),
        token_ms=row.token_ms and over(every.timed.gaps_ms[0], row.token_ms),
        ran=row.ran | {"timed_requests": len(first_ms[0])},
    )


def _first_tokens_ms(timed: Timed) -> list[list[float]]:
    return [
        [call_ms - sum(gaps) for call_ms, gaps in zip(*each, strict=True)]
        for each in zip(timed.calls_ms, timed.gaps_ms, strict=True)
    ]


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
