"""Hold our best sound ResNet50 row on the CPU against OpenVINO's own scripts, at batch 1.

The peers are OpenVINO in FP32, in BF16 where the CPU has it, and NNCF's INT8 with and without its
accuracy control. They get our calibration examples. Ours may be no slower than any that keeps F1
within 0.01. It needs `pip install nncf`.
"""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import f1_score

from benchmarks.harness import finish, measured, planned
from photofinish.measure import rounds
from photofinish.processes.remote import Call
from photofinish.report.text import figure, ratio
from photofinish.request import Request
from photofinish.results import ranking, stats
from photofinish.runs.server import start_server
from photofinish.scenarios.inference.specs import RowSpec
from photofinish.storage import cache
from photofinish.system.machine import has_native_bf16

MAX_DROP, ROUNDS, TIMEOUT_S = 0.01, 20, 3600
# Each peer is timed as the short script of this variant is.
PEERS = {"OpenVINO FP32": "openvino-fp32"}
PEERS |= {"OpenVINO BF16": "openvino-bf16"} if has_native_bf16() else {}
PEERS |= {"NNCF": "openvino-int8", "NNCF with accuracy control": "openvino-int8"}


def build_peer(peer: str, spec: RowSpec, folder: Path) -> float:
    """Store the peer's model in `folder`, and return its F1 on our scored examples."""
    os.environ["NNCF_CI"] = "1"
    import nncf
    import openvino

    prepared = spec.prepared
    (name,) = prepared.inputs.fields
    images = [prepared.calibration.read(i, 1)[name] for i in range(prepared.calibration.count)]
    module = torch.load(prepared.module_file, weights_only=False)
    model = openvino.convert_model(
        module, example_input=torch.from_numpy(images[0]), input=images[0].shape
    )
    model.inputs[0].get_tensor().set_names({name})
    settings = {"INFERENCE_PRECISION_HINT": "f32"} if peer.endswith("FP32") else {}
    if peer == "NNCF":
        model = nncf.quantize(model, nncf.Dataset(images), subset_size=len(images))
    elif peer.startswith("NNCF"):
        exact = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        pairs = nncf.Dataset([(e, exact(e)[0].argmax()) for e in images], lambda pair: pair[0])

        def agreement(compiled: Any, examples: Any) -> float:
            return float(np.mean([compiled(x)[0].argmax() == y for x, y in examples]))

        model = nncf.quantize_with_accuracy_control(
            model, pairs, pairs, agreement, max_drop=MAX_DROP, subset_size=len(images)
        )
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    compiled = openvino.compile_model(model, "CPU", settings)
    found = [compiled(prepared.inputs.read(i, 1))[0].argmax() for i in range(prepared.scored)]
    labels, classes = prepared.labels, sorted(set(prepared.labels))
    options = {"average": "macro", "sample_weight": prepared.weights, "zero_division": 0}
    return f1_score(labels, found, labels=classes, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="a folder of ImageNet classes")
    parser.add_argument("--out", type=Path, help="keep photofinish's rows in this file")
    args, lines = parser.parse_args(), []
    request = Request(
        models=("timm/resnet50.a1_in1k",),
        data=args.photos,
        backends=tuple(dict.fromkeys(["onnx-int8", *PEERS.values()])),
        batch_sizes=(1,),
        devices=("cpu",),
    )
    with start_server() as server, planned(server, request) as jobs, cache.scratch() as folder:
        results = measured(server, request, args.out, finals=False)
        for row in results.rows:
            state = ranking.state_of(row, results.limits)
            print(f"{row.name}: {ratio(row.speedup)}, F1 {row.quality.f1:.4f}, {state}", flush=True)
        best = ranking.leaders(results.rows, [], results.limits)[0]
        job = next(each for each in jobs if each.row.id == best.id)
        for peer, variant in PEERS.items():
            spec = dataclasses.replace(job.build.args[0], variant=variant)
            call = Call("benchmarks.against_nncf:build_peer", (peer, spec, folder))
            change = server.call(call, TIMEOUT_S) - results.rows[0].quality.f1
            with (
                server.spawn() as script,
                rounds.load(server, job, server.call(job.build), TIMEOUT_S) as worker,
            ):
                ours = rounds.warm(worker)
                script.keep(Call("benchmarks.short_scripts:Timed", (folder, spec)))
                speed = stats.paired_speedup(
                    *rounds.take_turns([rounds.warm(script), ours], ROUNDS)
                )
            cells = [f"{change:+.4f}", figure(speed.baseline_ms), ratio(speed)]
            lines.append([peer, *cells, change < -MAX_DROP or speed.value >= 1])
            print(*lines[-1], sep=" | ", flush=True)
    finish(["peer", "its change in F1", "its ms", f"speed of {best.name} ÷ the peer's"], lines)


if __name__ == "__main__":
    main()
