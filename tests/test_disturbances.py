import os
import subprocess
import sys
from dataclasses import replace

import pytest
from rows import results, row

from photofinish.report.disturbances import warnings
from photofinish.report.markdown import report
from photofinish.report.page import page
from photofinish.report.pick import PickOptions, pick
from photofinish.report.sections import sections
from photofinish.results.schema import Reading, Speedup


def held(reason, clock_mhz):
    return [Reading(time_s=0, clock_mhz=clock_mhz, top_clock_mhz=1980, throttle=[reason])] * 4


def section_with(**fields):
    (found,) = sections(results(row("base"), row("fast", 2.0, **fields)))
    return found


@pytest.mark.parametrize(
    ("figures", "cause", "cure"),
    [
        ({"telemetry": held("thermal", 1500)}, "1,500 of 1,980 MHz", "Let it cool"),
        ({"telemetry": held("power cap", 900)}, "throttled for fast", "Let it cool"),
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
    section = section_with(telemetry=held("power cap", 1700), waited_share=0.03)
    assert list(warnings(section.groups)) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how long threads wait")
def test_programs_that_take_the_cores_are_noticed(measure):
    spin = [sys.executable, "-c", "while True: pass"]
    hogs = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        found = measure("cnn", "eager-fp32")
    finally:
        for each in hogs:
            each.kill()
            each.wait()
    assert any("The machine was busy" in each for each in warnings(sections(found)[0].groups))
