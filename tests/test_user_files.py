"""Test that a user's model file is imported as Python itself would import it."""

import pytest

from photofinish import InputError

MODEL = """
import torch
import {name}

class Net(torch.nn.Linear):
    def forward(self, x):
        return {name}.twice(super().forward(x))

def build():
    return Net(8, 3), torch.randn(16, 8)
"""
SCRIPT = """
import argparse, torch

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, {option})
WIDTH = parser.parse_args().width

class Net(torch.nn.Linear):
    pass

def build():
    return Net(WIDTH, 3), torch.randn(16, WIDTH)
"""


@pytest.mark.parametrize("options", [{}, {"scenario": "training"}])
@pytest.mark.parametrize("name", ["kernels", "statistics"])
def test_a_module_beside_the_model_wins_over_a_preloaded_one(measure, tmp_path, name, options):
    (tmp_path / f"{name}.py").write_text("def twice(x):\n    return 2 * x\n")
    (tmp_path / "net.py").write_text(MODEL.format(name=name))
    (row,) = measure(f"{tmp_path / 'net.py'}:build", "eager-fp32", **options).rows
    assert row.status == "ok", row.reason


def test_a_file_that_the_model_does_not_import_hides_no_library(measure, tmp_path):
    (tmp_path / "numpy.py").write_text("raise RuntimeError('not the library')")
    (tmp_path / "net.py").write_text(SCRIPT.format(option="default=5"))
    (row,) = measure(f"{tmp_path / 'net.py'}:build", "eager-fp32", scenario="training").rows
    assert row.status == "ok", row.reason


def test_a_top_level_parse_args_gets_its_defaults(measure, tmp_path):
    (tmp_path / "net.py").write_text(SCRIPT.format(option="default=5"))
    (row,) = measure(f"{tmp_path / 'net.py'}:build", "eager-fp32").rows
    assert (row.status, list(row.params["input_shapes"].values())) == ("ok", [[5]])


def test_a_script_that_requires_arguments_gets_a_message(measure, tmp_path):
    (tmp_path / "net.py").write_text(SCRIPT.format(option="required=True"))
    with pytest.raises(InputError, match="give its options defaults"):
        measure(f"{tmp_path / 'net.py'}:build")
