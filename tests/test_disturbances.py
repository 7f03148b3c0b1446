"""Test the warnings about a throttled, busy or noisy machine."""

import sys
from dataclasses import replace

import psutil
import pytest
from rows import results, row

from photofinish.report.disturbances import warnings
from photofinish.report.markdown import report
from photofinish.report.page import page
from photofinish.report.pick import PickOptions, pick
from photofinish.report.sections import sections
from photofinish.results.schema import Reading, Speedup


def throttled(reason, clock_mhz):
    return [Reading(time_s=0, clock_mhz=clock_mhz, top_clock_mhz=1980, throttle=[reason])] * 4


def section_with(**fields):
    (found,) = sections(results(row("base"), row("fast", 2.0, **fields)))
    return found


@pytest.mark.parametrize(
    ("figures", "cause", "cure"),
    [
        ({"telemetry": throttled("thermal", 1500)}, "1,500 of 1,980 MHz", "Let it cool"),
        ({"telemetry": throttled("power cap", 900)}, "throttled for fast", "Let it cool"),
        ({"waited_share": 0.25}, "waited for a core 25%", "Stop other programs"),
    ],
)
def test_every_report_warns_of_a_disturbed_row_and_says_what_to_do(figures, cause, cure):
    section = section_with(**figures)
    for text in (report([section]), page([section]), repr(pick(section, PickOptions()))):
        assert cause in text
        assert cure in text


def test_a_wide_interval_is_noise():
    rough = replace(row("fast"), speedup=Speedup(value=2, low=1.6, high=2.5))
    (section,) = sections(results(row("base"), rough))
    (warning,) = warnings(section.groups)
    assert "noisy" in warning
    assert "Raise --rounds" in warning


def test_a_gpu_at_its_power_cap_and_a_short_wait_are_normal():
    section = section_with(telemetry=throttled("power cap", 1700), waited_share=0.03)
    assert list(warnings(section.groups)) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how long threads wait")
def test_a_program_that_takes_the_workers_core_is_noticed(measure, server):
    """The workers and one busy program share a single core, which leaves other tests theirs."""
    with server.spawn() as worker:
        fork_server = psutil.Process(worker.pid).parent()
    cores = fork_server.cpu_affinity()
    with psutil.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for process in (busy, fork_server):
                process.cpu_affinity(cores[:1])
            found = measure("cnn", "eager-fp32")
        finally:
            busy.kill()
            fork_server.cpu_affinity(cores)
    assert any("The machine was busy" in each for each in warnings(sections(found)[0].groups))
