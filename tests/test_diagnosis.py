"""Test the diagnosis of what limits a row, and the ceilings that it uses."""

import pytest
from rows import results, row

from photofinish.measure.diagnosis import diagnose
from photofinish.measure.jobs import Job
from photofinish.report.markdown import report
from photofinish.report.sections import sections
from photofinish.results.schema import Ceilings, Latency, Reading, Work
from photofinish.runs.ceilings import DeviceCeilings
from photofinish.scenarios.generation.plan import with_ceilings


def step(compute_ms=0, memory_ms=0, operators=500, state=None, **phases_ms):
    """Make the row of a step that takes 100 ms."""
    sizes = {"flops": 1, "bytes": 1, "bandwidth_gb_s": 1, "operators": operators}
    state = {"utilization": 1.0, "clock_mhz": 1900, "top_clock_mhz": 1980} | (state or {})
    return row(
        "base",
        latency_ms=Latency(median=100),
        phases_ms=phases_ms,
        work=Work(compute_ms=compute_ms, memory_ms=memory_ms, **sizes),
        telemetry=[Reading(time_s=time_s, **state) for time_s in (0.5, 1.5, 2.5)],
    )


@pytest.mark.parametrize(
    ("bound", "evidence", "measured"),
    [
        ("input", "take 35.0 ms of the step's 100", step(50, data=30, transfer=5)),
        ("launch", "busy 30% of the time", step(20, state={"utilization": 0.3})),
        ("launch", "its 500 operators have work for 1.00 ms", step(1, optimizer=50)),
        ("optimizer", "the optimizer takes 50.0 ms", step(10, 12, optimizer=50)),
        ("compute", "bound by arithmetic need 70.0 ms", step(70, 10, data=5)),
        ("compute", "far below both ceilings", step(8, 2)),
        ("compute", "busy 100%", step(70, state={"throttle": ["power cap"]})),
        ("bandwidth", "bound by memory traffic need 80.0 ms", step(5, 80)),
        ("throttled", "(thermal)", step(70, state={"throttle": ["thermal"]})),
        (
            "throttled",
            "900 of 1,980",
            step(70, state={"throttle": ["power cap"], "clock_mhz": 900}),
        ),
        ("capacity", "no room", row("base", status="oom", reason="no room")),
    ],
)
def test_a_diagnosis_names_the_cause_with_its_figures(bound, evidence, measured):
    found = diagnose(measured)
    assert found.bound == bound
    assert evidence in "; ".join(found.evidence)


def test_without_figures_there_is_no_diagnosis():
    assert diagnose(row("base")) is None


def test_an_inference_baseline_is_diagnosed_and_advised_from_its_other_rows(measure):
    plain, other, *_ = measure(":linear", "onnx-fp32", batch_sizes=(1, 64), preflight=True).rows
    advice = {each.action: each for each in plain.diagnosis.advice}
    assert plain.work.flops == 2 * 8 * 3
    assert plain.diagnosis.bound == "launch"
    assert advice["use a larger batch"].batch_size == 64
    assert advice["use a runtime that fuses operators"].gain.value == other.speedup.value


def test_a_ceiling_that_a_row_passes_is_measured_again(measure, known_ceilings, monkeypatch):
    known_ceilings.clear()
    measured, kinds = DeviceCeilings._measure, []

    def slow_at_first(self, job, kind):
        """The first rate of arithmetic is that of a machine which almost stood still."""
        kinds.append(kind)
        return 1e-15 if kind == "fp32" and kinds.count(kind) == 1 else measured(self, job, kind)

    monkeypatch.setattr(DeviceCeilings, "_measure", slow_at_first)
    (plain,) = measure(":linear", "eager-fp32", preflight=True).rows
    assert kinds == ["bandwidth", "fp32", "fp32"]
    reached_tflops = 2 * 4 * 8 * 3 / plain.latency_ms.median / 1e9
    assert plain.mfu == pytest.approx(reached_tflops / plain.work.tflops, rel=0.01)
    assert plain.mfu < 1
    assert plain.work.compute_ms < plain.latency_ms.median


@pytest.mark.parametrize(("tflops", "trusted"), [(1e-4, True), (1e4, False)])
def test_a_prefill_share_is_recomputed_and_never_clamped(server, tflops, trusted):
    ran = {"activations": "fp32", "prefill_flops": tflops * 1e9}
    ceilings = Ceilings(bandwidth_gb_s=1, tflops=1e-6, prefill_share=tflops / 1e-6)
    timed = row("base", ttft_ms=1, ran=ran, ceilings=ceilings)
    job = Job(row=timed, threads=1, build=None, workload=None, judge=None)
    found = DeviceCeilings(server, 60).rechecking(job, with_ceilings).figures(timed, None, None)
    assert found.ceilings.prefill_share == pytest.approx(tflops / found.ceilings.tflops, rel=0.01)
    assert (found.ceilings.prefill_share < 1) == trusted
    assert ("cannot be trusted" not in report(sections(results(found)))) == trusted


def test_a_step_that_needs_more_than_its_own_time_is_distrusted():
    assert "cannot be trusted" in "; ".join(diagnose(step(110)).evidence)
    assert "time for arithmetic 110.0%" in report(sections(results(step(110))))
    assert "cannot be trusted" not in report(sections(results(step(90))))
