"""Judges a row: its outputs decide whether its status is `ok` or `wrong`."""

from dataclasses import replace

from photofinish.measure.jobs import Built, Job, Outputs
from photofinish.results.schema import Row


def judged(
    row: Row, job: Job, built: Built, outputs: Outputs, reference: Outputs, expected: Outputs
) -> Row:
    """Returns the row with its status and quality.

    `reference` holds the baseline's outputs, and `expected` those that this row should have. The
    row is wrong if the job's `judge` finds a fault in its outputs, or if building it found one.
    """
    quality, fault = job.judge(outputs, reference, expected)
    fault = built.fault or fault
    return replace(
        row,
        status="wrong" if fault else "ok",
        reason=fault,
        quality=quality,
        warnings=[*row.warnings, *built.warnings],
        outputs=job.sketch(outputs) if job.sketch else [],
    )
