"""Work done once, in a worker: build a model and preprocess its data."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from photofinish import cache
from photofinish.datasets import samples
from photofinish.datasets.preprocessing import Images
from photofinish.datasets.store import Store, write_store
from photofinish.errors import InputError
from photofinish.inference import modules, portable, sources
from photofinish.inference.building import build_model
from photofinish.inference.entrants import baseline_of, entrants_for
from photofinish.inference.examples import Chosen, choose
from photofinish.inference.opaque import OnnxFile
from photofinish.inference.packing import keep_preprocessing
from photofinish.inference.prepared import MODULE_FILE, Prepared
from photofinish.inference.pruning import prune
from photofinish.inference.workload import read_batch
from photofinish.interfaces import CALIBRATION_METHODS, Model
from photofinish.request import Request
from photofinish.results import Machine

NO_CALIBRATION = "no example can be spared to calibrate on; give more, or --calibration-data"


def prepare(
    name: str,
    request: Request,
    devices: Sequence[str],
    machine: Machine,
    folder: Path,
    for_export: bool,
) -> Prepared:
    imported_before = set(sys.modules)
    model, source = build_model(name, request)
    code = modules.code_hash(model.module, set(sys.modules) - imported_before)
    entrants = entrants_for(model, request.backends, devices)
    calibrate = any(each.calibrated and not each.unavailable for each in entrants)
    chosen = choose(model, request, calibrate, folder, source)
    model = chosen.model

    inputs, scored, labels, calibration = _stores(chosen, request, folder)
    if calibration is None:
        entrants = [
            dataclasses.replace(each, unavailable=each.unavailable or NO_CALIBRATION)
            if each.calibrated
            else each
            for each in entrants
        ]
    if for_export:
        keep_preprocessing(model, chosen.scored.items, folder)
    module_file = folder / MODULE_FILE
    flat = modules.Flat(model.module, list(inputs.fields)).eval()
    portable.save(flat, module_file)
    # The pickle holds what neither weights nor files show, such as a layer's settings.
    code = cache.digest(code, cache.digest_files([module_file]))
    unreadable = [*chosen.unreadable, *inputs.unreadable.values()]
    unreadable += calibration.unreadable.values() if calibration else ()
    unreadable = sources.from_here(unreadable)
    params: dict[str, object] = {
        "weights": modules.weights_hash(model.module),
        "code": code,
        "data": cache.digest(inputs.digest, labels),
        "checkpoint": model.checkpoint,
        "random_weights": model.random_weights,
        "task": model.task,
        "labelled": labels is not None,
        "dataset": chosen.scored.name,
        "input_shapes": {name: list(shape) for name, (_, shape) in inputs.fields.items()},
        "calibration": chosen.calibration.name if calibration and chosen.calibration else None,
    }
    restricted = calibration and request.calibration_methods != CALIBRATION_METHODS
    assumed = isinstance(model.preprocess, Images) and model.classifies is None
    remarks = {
        "calibration_methods": restricted and list(request.calibration_methods),
        "baseline": _about_baseline(model),
        "outputs": request.outputs,
        "scores_output": chosen.scores_output,
        "preprocessing": assumed and str(model.preprocess),
        "classes": chosen.assumed,
        "unreadable": sources.named_faults(unreadable),
    }
    params |= {key: value for key, value in remarks.items() if value}
    notes = [*chosen.notes, *(f"Left out {each}" for each in unreadable)]
    notes += [f"{len(unreadable)} example(s) cannot be read."] * bool(unreadable)
    notes += [f"Images get: {model.preprocess}; see --mean, --std and --crop-share."] * assumed
    hardware = dataclasses.replace(machine, cores=None)
    prepared = Prepared(
        name=name,
        module_file=module_file,
        import_path=sys.path,
        artifact_key=cache.digest(code, inputs.fields, vars(hardware), model.batch_size),
        baseline=baseline_of(model),
        fixed_batch_size=model.batch_size,
        inputs=inputs,
        scored=scored,
        labels=labels,
        classifies=model.classifies,
        scores_output=chosen.scores_output,
        calibration=calibration,
        calibration_methods=request.calibration_methods,
        entrants=entrants,
        params=params,
        notes=notes,
    )
    return prepared if request.prune is None else _with_pruned(prepared, flat, request)


def _stores(
    chosen: Chosen, request: Request, folder: Path
) -> tuple[Store, int, list[int] | None, Store | None]:
    """The inputs, how many of them are scored, their labels, and the calibration examples."""
    model, examples = chosen.model, chosen.scored
    items = itertools.chain(examples.items, samples.probes(model.task))
    inputs, hashes = write_store(folder / "inputs", items, model.preprocess)
    if not (scored := len(examples.items) - len(inputs.unreadable)):
        raise sources.nothing_readable(examples.name, inputs.unreadable.get(0, "there is none"))
    labels = None
    if examples.labels is not None:
        labels = [int(each) for i, each in enumerate(examples.labels) if i not in inputs.unreadable]
    if chosen.calibration is None:
        return inputs, scored, labels, None
    calibration, _ = write_store(
        folder / "calibration", chosen.calibration.items, model.preprocess, set(hashes)
    )
    if not calibration.count and request.calibration_data:
        raise InputError(
            f"every calibration example ({chosen.calibration.name}) is also scored or unreadable; "
            "give --calibration-data other examples"
        )
    return inputs, scored, labels, calibration if calibration.count else None


def _with_pruned(prepared: Prepared, flat: modules.Flat, request: Request) -> Prepared:
    share = request.prune or 0
    example = read_batch(prepared.inputs, 0, prepared.fixed_batch_size or 1)
    facts = prune(flat, example, share, request.prune_method == "structured")
    file = prepared.module_file.with_name("pruned.pt")
    portable.save(flat, file)
    pruned = dataclasses.replace(
        prepared,
        module_file=file,
        artifact_key=cache.digest(prepared.artifact_key, cache.digest_files([file])),
        params=prepared.params | {"pruning": f"{share * 100:g}% {request.prune_method}"},
        facts=facts,
    )
    return dataclasses.replace(prepared, pruned=pruned)


def _about_baseline(model: Model) -> str | None:
    """Said wherever the baseline is not a Python module."""
    kinds = {
        OnnxFile: "the file's own graph in ONNX Runtime",
        torch.jit.ScriptModule: "the TorchScript as it was given",
        torch.fx.GraphModule: "the exported graph, run operator by operator",
    }
    held = (model.module, *model.module.children())
    found = (text for kind, text in kinds.items() if any(isinstance(e, kind) for e in held))
    return next((f"{baseline_of(model)}, {text}" for text in found), None)
