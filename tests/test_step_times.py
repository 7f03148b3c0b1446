"""Test the learned time of a step, the measurements behind it, and the cost of an epoch."""

import dataclasses

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from photofinish import InputError
from photofinish.cli.commands import main
from photofinish.estimation import calls, gpus, roofline
from photofinish.estimation.learned import measurements
from photofinish.estimation.trace import Operator, Signature, Trace
from photofinish.results.schema import read_results
from photofinish.runs.gpu_measurement import implied_data_sheet, measure_gpu
from photofinish.storage.paths import gpus_folder

H100 = measurements.SHIPPED / "h100.json"


@pytest.fixture
def own_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    gpus_folder().mkdir(parents=True)
    return gpus_folder()


@pytest.fixture
def product(api):
    """Return a function that estimates a product of two matrices of 8,192 by 8,192 in BF16."""
    with torch.device("meta"):
        model = nn.Linear(8192, 8192, bias=False)

    def product(gpu):
        options = {"gpu": gpu, "precisions": ["bf16"], "batch_sizes": [8192]}
        return api.estimate(model, torch.randn(2, 8192), **options).rows[0].estimate

    return product


def test_the_shipped_measurements_are_small_and_name_their_gpus():
    files = sorted(measurements.SHIPPED.iterdir())
    assert [each.name for each in files] == ["h100.json", "h200.json"]
    assert sum(each.stat().st_size for each in files) < 2_000_000
    for each in files:
        assert gpus.short_name(measurements.read(each).device) == each.stem


def test_a_large_product_runs_at_a_known_share_of_the_data_sheet(product):
    times = product("h100")
    assert 550 < 2 * 8192**3 / times.learned_ms / 1e9 < 850
    assert times.learned_low_ms < times.learned_ms < times.learned_high_ms
    assert "H100" in times.learned_from
    assert times.learned_guessed is None


def test_a_gpu_without_measurements_gets_a_scaled_guess_with_a_wider_interval(product):
    measured, scaled = product("h100"), product("a100-80gb")
    assert scaled.learned_ms / measured.learned_ms == pytest.approx(989 / 312, rel=0.1)
    assert "A100-80GB has not been measured" in scaled.learned_guessed
    widths = [each.learned_high_ms / each.learned_low_ms for each in (measured, scaled)]
    assert widths[1] > 1.5 * widths[0]


def test_a_gpu_of_the_users_own_is_learned_from_its_file(product, own_gpus):
    h100 = measurements.read(H100)
    for each in h100.series:
        each.timings[:] = [replace(old, device_us=2 * old.device_us) for old in each.timings]
    own = replace(h100, device="Half an H100")
    measurements.write(own, own_gpus / "half.json")
    times = product("Half")
    assert times.learned_ms / product("h100").learned_ms == pytest.approx(2, rel=0.05)
    assert (times.learned_from, times.learned_guessed) == ("Half an H100", None)


def test_a_damaged_file_of_measurements_is_refused_only_when_it_is_used(product, own_gpus):
    (own_gpus / "cut.json").write_text(H100.read_text()[:5000])
    (own_gpus / "few.json").write_text(H100.read_text().replace('"product"', '"other"'))
    for name in ("cut", "few"):
        with pytest.raises(InputError, match=f"{name}.json .* `photofinish measure-gpu"):
            product(name)
    assert product("h100").learned_ms


def test_a_step_of_operators_that_were_never_measured_is_a_guess(api):
    class Sorting(nn.Linear):
        def forward(self, x):
            return super().forward(x.sort().values[:, :8])

    (row,) = api.estimate(Sorting(8, 8), torch.randn(2, 2**16), batch_sizes=[512]).rows
    assert "such as sort" in row.estimate.learned_guessed


def test_an_epoch_costs_its_steps_at_the_price(shared_server, tmp_path, capsys):
    words = ["estimate", "cnn", "--train", "--batch-sizes=50", "--price-per-hour=3.6"]
    assert main([*words, "--epoch-samples=50000000", f"--out={tmp_path}/e.json"]) == 0
    assert "cost of an epoch" in capsys.readouterr().out
    (row,) = read_results(tmp_path / "e.json").rows
    assert row.epoch_s == pytest.approx(1000 * row.estimate.learned_ms, rel=1e-3)
    assert main(["report", f"{tmp_path}/e.json", "--format=csv"]) == 0
    names, values = (line.split(",") for line in capsys.readouterr().out.splitlines())
    cost = values[names.index("cost_per_epoch") - len(names)]
    assert float(cost) == pytest.approx(row.epoch_s / 1000, rel=1e-3)
    assert main(words) == 0
    assert "Give --epoch-samples" in capsys.readouterr().out
    assert main(["estimate", "cnn", "--price-per-hour=3"]) == 2
    assert "--price-per-hour is for training" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("host_ms", "waits", "steps_overlap", "expected_ms"),
    [(1, False, True, 20), (3, False, True, 30), (1, False, False, 21), (1, True, True, 30)],
)
def test_the_slower_of_host_and_device_sets_the_time_unless_the_host_waits(
    host_ms, waits, steps_overlap, expected_ms
):
    facts = {"name": "add", "phase": "forward", "flops": 0, "traffic_bytes": 0, "waits": waits}
    operator = Operator(**facts, arithmetic="fp32", signature=Signature("elementwise", "", (1,)))
    trace = Trace(blocks=[], operators=[], spans={}, parameters=0, attention=[], guessed=None)
    trace = dataclasses.replace(trace, operators=[operator] * 10, steps_overlap=steps_overlap)
    assert roofline.step_ms(trace, lambda _: roofline.Cost(host_ms, 2)) == expected_ms


@pytest.mark.parametrize(
    ("full_name", "key"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("Tesla T4", "t4"),
    ],
)
def test_a_gpu_is_named_as_its_data_sheet_is(full_name, key):
    assert gpus.short_name(full_name) == key


def test_the_rates_that_the_h100s_times_imply_are_those_of_its_data_sheet():
    sheet = gpus.DATA_SHEETS["h100"]
    implied = implied_data_sheet(measurements.read(H100).series, 1, (9, 0))
    assert implied.tflops == pytest.approx(sheet.tflops, rel=0.15)
    assert implied.bandwidth_gb_s == pytest.approx(sheet.bandwidth_gb_s, rel=0.15)


def test_the_spread_is_the_same_for_a_seed_and_has_every_family(server):
    draw = calls.draw_operators(range(200), gpus.on_gpu((9, 0), None))
    first, again = ([(e.name, e.signature) for e in server.call(draw)] for _ in range(2))
    assert first == again
    assert {signature.family for _, signature in first} == set(measurements.FAMILIES)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_measuring_without_a_gpu_is_refused(shared_server, own_gpus, capsys):
    assert main(["measure-gpu"]) == 2
    assert "there is no GPU to measure" in capsys.readouterr().err
    assert list(own_gpus.iterdir()) == []


@pytest.mark.gpu
def test_a_measured_gpu_can_be_named_in_an_estimate(server, own_gpus, product):
    path = measure_gpu("mine", "cuda:0", False, server, layers=200)
    assert path == own_gpus / "mine.json"
    assert product("mine").learned_from == torch.cuda.get_device_name()
