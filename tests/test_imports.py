"""Test that the fork server imports what a run's workers need, and little else."""

import psutil
import pytest
from conftest import full_name
from PIL import Image
from sklearn.datasets import load_sample_images

from photofinish.datasets.samples import _photographs
from photofinish.estimation.calls import hardware_of, trace_row
from photofinish.loading.fingerprint import fingerprint
from photofinish.processes.remote import Call
from photofinish.request import Request
from photofinish.runs.run import check, jobs_for
from photofinish.runs.server import start_server

LARGE = {"timm", "torchvision", "transformers", "torch._inductor.compile_fx"}


def evaluate(expression):
    return Call("builtins:eval", (expression, {}))


MODULES = evaluate("set(__import__('sys').modules)")


def planned(server, folder, model, *backends):
    request = Request(
        models=(full_name(model),),
        backends=backends,
        batch_sizes=(2,),
        devices=("cpu",),
        examples=4,
        random_weights=True,
    )
    (name,), devices, machine = check(request, server)
    folder.mkdir()
    return jobs_for(name, request, devices, machine, server, folder)


def identity(job):
    return job.row.id, job.row.params["code"], job.build.args[0].prepared.artifact_key


def imported_by(server, call):
    with server.spawn() as worker:
        before = worker.call(MODULES)
        worker.call(call)
        return worker.call(MODULES) - before


def test_the_server_imports_a_library_once_a_model_or_variant_needs_it(tmp_path):
    """One server takes all the steps, since each new one costs seconds."""
    with start_server() as fresh:
        first = planned(fresh, tmp_path / "first", "lstm", "torchscript-fp32")
        hardware = fresh.call(hardware_of("cpu"))
        for call in (first[1].build, trace_row("inference", first[0].eager_spec, hardware)):
            assert len(imported_by(fresh, call)) < 20
        assert not LARGE & fresh.call(MODULES)

        (job,) = planned(fresh, tmp_path / "timm", "mobilenet", "eager-fp32")
        assert LARGE & fresh.call(MODULES) == {"timm", "torchvision"}
        assert len(imported_by(fresh, job.build)) < 20

        planned(fresh, tmp_path / "vit", "digits-vit", "compile-fp32")
        assert fresh.call(MODULES) >= LARGE
        mask = "__import__('transformers').AttentionMaskInterface()['sdpa'].__name__"
        assert fresh.call(evaluate(mask)) == "mask_only_if_given"

        assert fresh.call(Call("gc:isenabled"))
        assert psutil.Process(fresh.call(Call("os:getppid"))).num_threads() == 1
        again = planned(fresh, tmp_path / "again", "lstm", "torchscript-fp32")
    assert list(map(identity, again)) == list(map(identity, first))


def test_a_users_file_finds_the_libraries_imported_and_stays_out_of_the_server(server, tmp_path):
    (tmp_path / "own_net.py").write_text(
        "import sys, torch\n"
        "assert {'timm', 'transformers.modeling_utils', 'pandas'} <= set(sys.modules)\n"
        "class Net(torch.nn.Linear): pass\n"
        "def build(): return Net(8, 3), torch.randn(16, 8)\n"
    )
    planned(server, tmp_path / "own", f"{tmp_path}/own_net.py:build", "eager-fp32")
    assert "own_net" not in server.call(MODULES)


@pytest.mark.quick
def test_the_sample_photographs_are_those_of_scikit_learn():
    """Stored rows hold the hash of crops of these images."""
    theirs = [Image.fromarray(array) for array in load_sample_images().images]
    assert fingerprint(_photographs()) == fingerprint(theirs)
