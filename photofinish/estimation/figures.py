"""A trace's peak as the fields of a row."""

from dataclasses import replace

from photofinish.estimation.allocator import Peak
from photofinish.estimation.trace import Hardware, Trace
from photofinish.results.schema import Estimate, Row


def with_memory(row: Row, trace: Trace, peak: Peak, hardware: Hardware) -> Row:
    estimate = Estimate(
        reserved_bytes=peak.reserved,
        modules=peak.by_module(),
        attention=trace.attention,
        guessed=trace.guessed,
        capacity_bytes=hardware.capacity_bytes,
        fits=peak.fits,
    )
    return replace(
        row, parameters=trace.parameters, estimate_bytes=peak.by_category(), estimate=estimate
    )
