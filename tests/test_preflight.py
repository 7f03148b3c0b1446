from dataclasses import replace

from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.request import Request
from photofinish.results.writer import open_result_file
from photofinish.runs.preflight import run_preflight
from photofinish.runs.run import check, jobs_for


def test_only_a_scenario_in_the_table_of_estimates_gets_a_preflight(server, tmp_path, capsys):
    (tmp_path / "model.py").write_text("from torch import nn\nbuild = lambda: nn.Linear(8, 3)\n")
    options = {"backends": ("eager-fp32",), "batch_sizes": (4,), "devices": ("cpu",)}
    request = Request(models=(f"{tmp_path}/model.py:build",), input_shape=(8,), **options)
    (name,), devices, machine = check(request, server)
    (listed,) = jobs_for(name, request, devices, machine, server, tmp_path)
    unlisted = replace(listed, row=replace(listed.row, scenario="toy"))
    capsys.readouterr()
    with open_result_file(tmp_path / "run.json") as file:
        found = run_preflight([unlisted, listed], server, file, MeasureOptions(), Progress())
    assert found[0] is unlisted
    assert found[1].row.estimate_bytes["parameters"] == 4 * (8 * 3 + 3)
    assert capsys.readouterr().err == ""
