"""The tables of a language model, which show prefill and decode separately."""

from photofinish.report import metrics
from photofinish.report.scenarios.view import Quantity, RankedView
from photofinish.report.sections import Section
from photofinish.report.tables import grid
from photofinish.report.text import escape, figure, ratio
from photofinish.results.schema import LENGTHS, Latency, Row


def phases(section: Section) -> list[str]:
    """Returns the tables of prefill and of decode for which the rows have figures."""
    tables = []
    if any(row.ttft_ms for row in section.rows):
        title = "Prefill: ms to the first token, prompt tokens/s (share of the compute ceiling)"
        tables.append(grid(section, title, _prefill))
    if any(row.prefill_ms and row.prefill_ms.p95 for row in section.rows):
        title = "Time to the first token, ms: median / p95 / p99"
        tables.append(grid(section, title, lambda row: _percentiles(row.prefill_ms)))
    if any(row.token_ms for row in section.rows):
        title = "Decode: tokens/s (share of the bandwidth ceiling), and speed-up"
        if section.has_intervals:
            title += " (95% interval)"
        tables.append(grid(section, title, _decode))
        title = "Time per output token, ms: median / p95 / p99"
        tables.append(grid(section, title, lambda row: _percentiles(row.token_ms)))
    return tables


def quality(section: Section) -> str:
    def cell(row: Row) -> str | None:
        if not (found := row.quality) or found.agreement is None:
            return None
        if (score := found.deciding) is None:
            return (
                f"{found.output_error:.2g}, {found.agreement:.1%}"
                if section.random_weights
                else None
            )
        text = metrics.value_text(score)
        if score.change and not row.is_baseline:
            text += f" ({metrics.change_text(score, score.change.value)})"
        return f"{text}, {found.agreement:.1%}"

    title = next(map(metrics.heading, section.metrics.values()), "Perplexity")
    first = "Output error" if section.random_weights else f"{escape(title)} (its change)"
    return grid(section, f"{first}, and next-token agreement with the baseline", cell)


def _prefill(row: Row) -> str | None:
    if not (row.ttft_ms and row.prefill_tokens_per_s):
        return None
    share = _share(row.ceilings.prefill_share if row.ceilings else None)
    return f"{figure(row.ttft_ms)} ms, {figure(row.prefill_tokens_per_s)}{share}"


def _decode(row: Row) -> str | None:
    if not row.decode_tokens_per_s:
        return None
    share = _share(row.ceilings.decode_share if row.ceilings else None)
    gain = f", {ratio(row.decode_speedup)}" if row.decode_speedup else ""
    return f"{figure(row.decode_tokens_per_s)}{share}{gain}"


def _percentiles(times: Latency | None) -> str | None:
    if times is None:
        return None
    return " / ".join(figure(ms) if ms else "–" for ms in (times.median, times.p95, times.p99))


def _share(share: float | None) -> str:
    return f" ({share:.{0 if share >= 0.1 else 1}%})" if share else ""


def _first_token_p95_ms(row: Row) -> float | None:
    return row.prefill_ms.p95 if row.prefill_ms and "prompts" in row.params else None


def _rate(row: Row) -> str | None:
    rate = row.decode_tokens_per_s
    return f"decoding {figure(rate)} tokens/s" if rate else None


VIEW = RankedView(
    timings=phases,
    quality=quality,
    rates=(
        Quantity("Decode, tokens/s", lambda row: row.decode_tokens_per_s),
        Quantity("Prefill, tokens/s", lambda row: row.prefill_tokens_per_s),
        Quantity("First token, p95 ms", _first_token_p95_ms, optional=True),
    ),
    score_title="perplexity",
    units="new tokens",
    scored="token",
    min_scored=64,
    more_data="give a longer text",
    compared_times=3,
    end_to_end=True,
    exports=True,
    row_options=(*LENGTHS, "prompts"),
    rate=_rate,
)
