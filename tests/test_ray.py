"""Test runs on a Ray cluster, whose nodes are all on this host."""

import contextlib
import socket
import time
from pathlib import Path

import numpy as np
import pytest

from photofinish import InputError
from photofinish.cluster import bundle
from photofinish.cluster.connection import connected, kept_to_this_machine
from photofinish.errors import RowFailure
from photofinish.measure.progress import Progress
from photofinish.request import Request
from photofinish.results.schema import read_results

MODEL = """
import os, time, torch
import neighbour

def build():
    with open({log!r}, "a") as log:
        print(__file__, file=log)
    if stalled := os.environ.get("STALL_AND_MARK"):
        open(stalled, "w").close()
        time.sleep(3600)
    return torch.nn.Linear(neighbour.WIDTH, 3)
"""


@pytest.mark.slow
def test_two_nodes_give_a_local_runs_rows_though_one_is_killed(tmp_path, measure, start_cli):
    (project := tmp_path / "project").mkdir()
    (project / "net.py").write_text(MODEL.format(log=str(log := tmp_path / "built.log")))
    (project / "neighbour.py").write_text("WIDTH = 8")
    draws, data, out = np.random.default_rng(0), tmp_path / "data.npz", tmp_path / "ray.json"
    np.savez(data, x=draws.normal(size=(40, 8)).astype("float32"), y=draws.integers(3, size=40))
    model, sizes = f"{project / 'net.py'}:build", (1, 2, 3, 4)
    options = {"data": str(data), "batch_sizes": sizes, "input_shape": (8,), "threads": 1}
    local = measure(model, "torchscript-fp32", examples=40, **options)
    log.unlink()
    with kept_to_this_machine(tmp_path):
        cluster_utils = pytest.importorskip("ray.cluster_utils")
        cluster = cluster_utils.Cluster(
            True, head_node_args={"num_cpus": 1, "include_dashboard": False}
        )
        try:
            # The second node stalls in its first task, so it is sure to be killed at work.
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("STALL_AND_MARK", str(stalled := tmp_path / "stalled"))
                second_node = cluster.add_node(num_cpus=1)
            command = f"""run {model} --data {data} --input-shape 8 --backends torchscript-fp32
                --batch-sizes 1,2,3,4 --iterations 4 --final-pairs 0 --out {out}
                --ray {cluster.address}"""
            run = start_cli(*command.split())
            while run.poll() is None and not stalled.exists():
                time.sleep(0.05)
            cluster.remove_node(second_node, allow_graceful=False)
            _, errors = run.communicate(timeout=240)
        finally:
            cluster.shutdown()
    assert (run.returncode, "it will be run again" in errors) == (0, True), errors
    assert f"Preparing {model} for cpu" in errors
    found = read_results(out)
    assert sorted((r.id, r.model, r.status, r.quality.f1) for r in found.rows) == sorted(
        (r.id, r.model, "ok", r.quality.f1) for r in local.rows
    )
    assert 0 < found.rows[0].quality.f1 < 1
    nodes = {row.id: row.node for row in found.rows}
    assert all(row.node == nodes[row.baseline_id] is not None for row in found.rows)
    copies = set(log.read_text().split())
    assert (len(copies), str(project / "net.py") in copies) == (2, False)


def test_a_node_whose_cores_stay_taken_ends_the_run_with_the_cause(tmp_path, monkeypatch):
    with kept_to_this_machine(tmp_path):
        ray = pytest.importorskip("ray")
        from photofinish.cluster import pool

        monkeypatch.setattr(pool, "MAX_WITHOUT_AGENTS_S", 1.0)
        ray.init("local", num_cpus=2, include_dashboard=False)
        try:
            ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
            with contextlib.closing(pool.Pool(0, {}, False, Progress())) as waiting:
                waiting.tasks.append(pool.Task(order=None, start=None, finish=None))
                with pytest.raises(RowFailure, match=r"needs 2 core\(s\) to itself.*ray status"):
                    waiting.work()
        finally:
            ray.shutdown()


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path):
    with kept_to_this_machine(tmp_path), socket.socket() as unused:
        pytest.importorskip("ray")
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(InputError, match="ConnectionRefused"), connected(address, False):
            pass


@pytest.mark.quick
def test_a_bundle_holds_what_a_request_needs_and_its_paths_lead_there(tmp_path, monkeypatch):
    wanted = [
        *("code/package/__init__.py", "code/package/net.py", "code/settings.json"),
        *("graphs/net.onnx", "graphs/net.onnx.data", "data/table.csv", "data/photos/a.png"),
    ]
    for name in [*wanted, "code/.git/x", "code/env/pyvenv.cfg", "graphs/other.onnx", "here/x"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("image,label\nphotos/a.png,1")
    (tmp_path / "code/loop").symlink_to(tmp_path)
    models = ("../code/package/net.py:build", str(tmp_path / "graphs/net.onnx"), "resnet18")
    request = Request(models=models, data="../data/table.csv", folder=str(tmp_path / "here"))
    packed, paths = bundle.bundle_of(request)
    bundle.pack(paths, tmp_path / "bundle.tar")
    # Before Python 3.11.4, this method takes no filter.
    monkeypatch.delattr("tarfile.TarFile.extractall")
    bundle.unpack(tmp_path / "bundle.tar", root := tmp_path / "node")
    there, copy = packed.unpacked(root), root / tmp_path.relative_to("/")
    assert {str(f.relative_to(copy)) for f in root.rglob("*") if f.is_file()} == set(wanted)
    assert (copy / "data/table.csv").read_text() == "image,label\nphotos/a.png,1"
    assert Path(there.folder, there.models[1]).samefile(copy / "graphs/net.onnx")
    assert (there.models[::2], packed.spelled) == (models[::2], {there.models[1]: models[1]})
    monkeypatch.setattr(bundle, "MAX_BESIDE_FILES", 2)
    with pytest.raises(InputError, match="a folder of their own"):
        bundle.bundle_of(request)
