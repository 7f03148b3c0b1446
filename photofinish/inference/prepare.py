"""Work done once, in a worker: check the request, build each model and preprocess its data."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import cloudpickle
import torch

from photofinish import cache, catalog, registry
from photofinish.datasets import samples
from photofinish.datasets.store import write_store
from photofinish.errors import InputError, one_line
from photofinish.inference import modules
from photofinish.inference.examples import choose, locate
from photofinish.inference.pruning import prune
from photofinish.inference.request import BASELINE, Entrant, Prepared, Request
from photofinish.inference.workload import read_batch
from photofinish.interfaces import CALIBRATION_METHODS, Model, ModelRequest
from photofinish.machine import describe, missing_device
from photofinish.results import Machine

NORM_CALIBRATION_EXAMPLES = 16


def check(request: Request) -> tuple[list[str], list[str], Machine]:
    """Refuses unknown names before anything is measured; gives the models, devices and machine."""
    names = [registry.find_model(name)[0] for name in request.models]
    registry.select_variants(request.backends or ())
    for data in filter(None, (request.data, request.calibration_data)):
        locate(data)
    devices = list(dict.fromkeys(_resolve(device) for device in request.devices))
    gpu = next((device for device in devices if device != "cpu"), None)
    return list(dict.fromkeys(names)), devices, describe(gpu)


def prepare(
    name: str, request: Request, devices: Sequence[str], machine: Machine, folder: Path
) -> Prepared:
    torch.set_num_threads(machine.cores or 1)
    imported_before = set(sys.modules)
    model = build_model(name, request)
    code = modules.code_hash(model.module, set(sys.modules) - imported_before)
    entrants = _entrants(model, request.backends, devices)
    calibrate = any(each.calibrated and not each.unavailable for each in entrants)
    chosen = choose(model, request, calibrate)

    items = [*chosen.scored.items, *samples.probes(model.task)]
    inputs, hashes = write_store(folder / "inputs", items, model.preprocess)
    scored = len(chosen.scored.items)
    labels = None if chosen.scored.labels is None else [int(each) for each in chosen.scored.labels]
    calibration = None
    if chosen.calibration:
        calibration, _ = write_store(
            folder / "calibration", chosen.calibration.items, model.preprocess, set(hashes)
        )
        if not calibration.count:
            raise InputError(
                f"every calibration example ({chosen.calibration.name}) is also scored; "
                "give --calibration-data other examples"
            )

    module_file = folder / "module.pt"
    flat = modules.Flat(model.module, list(inputs.fields)).eval()
    torch.save(flat, module_file, pickle_module=cloudpickle)
    # The pickle holds what neither weights nor files show, such as a layer's settings.
    code = cache.digest(code, cache.digest_files([module_file]))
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
        "calibration": chosen.calibration and chosen.calibration.name,
    }
    if calibration and request.calibration_methods != CALIBRATION_METHODS:
        params["calibration_methods"] = list(request.calibration_methods)
    hardware = dataclasses.replace(machine, cores=None)
    prepared = Prepared(
        name=name,
        module_file=module_file,
        import_path=sys.path,
        artifact_key=cache.digest(code, inputs.fields, vars(hardware)),
        inputs=inputs,
        scored=scored,
        labels=labels,
        calibration=calibration,
        calibration_methods=request.calibration_methods,
        entrants=entrants,
        params=params,
        notes=chosen.notes,
    )
    if request.prune is None:
        return prepared
    example = read_batch(inputs, 0, 1)
    facts = prune(flat, example, request.prune, request.prune_method == "structured")
    torch.save(flat, pruned_file := folder / "pruned.pt", pickle_module=cloudpickle)
    pruned = dataclasses.replace(
        prepared,
        module_file=pruned_file,
        artifact_key=cache.digest(prepared.artifact_key, cache.digest_files([pruned_file])),
        params=params | {"pruning": f"{request.prune * 100:g}% {request.prune_method}"},
        facts=facts,
    )
    return dataclasses.replace(prepared, pruned=pruned)


def build_model(name: str, request: Request) -> Model:
    torch.manual_seed(0)
    asked = ModelRequest(
        name=name, random_weights=request.random_weights, input_shape=request.input_shape
    )
    try:
        model = registry.find_model(name)[1].build(asked)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot build {name} ({one_line(error)}); --verbose shows where it failed"
        ) from error
    model.module.eval().requires_grad_(False).to("cpu", torch.float32)
    if model.random_weights:
        examples = model.calibration or samples.examples(model.task, NORM_CALIBRATION_EXAMPLES, 2)
        modules.calibrate_batch_norm(model.module, model.preprocess(examples.items))
    return model


def _resolve(device: str) -> str:
    if device == "auto":
        return "cpu" if missing_device("cuda") else "cuda"
    return re.sub(":0+$", "", device)


def _entrants(
    model: Model, patterns: Sequence[str] | None, devices: Sequence[str]
) -> list[Entrant]:
    """A variant that was asked for gets a row even where it fits none of the devices."""
    known = registry.variants()
    asked = registry.select_variants([BASELINE, *(patterns or ["all"])])
    asked.sort(key=lambda name: known[name][0] is not known[BASELINE][0])
    kinds = {catalog.device_type(device) for device in devices}
    entrants = []
    for device in devices:
        kind = catalog.device_type(device)
        for name in asked:
            _, variant = known[name]
            if patterns:
                wanted = kind in variant.devices or not kinds & set(variant.devices)
            else:
                suits = variant.suits is None or variant.suits(model.module)
                wanted = kind in variant.default_on and suits
            if wanted:
                entrant = Entrant(
                    variant=name,
                    precision=variant.precision,
                    device=device,
                    calibrated=bool(variant.calibrates and variant.calibrates(model.module)),
                    unavailable=catalog.why_unavailable(name, device),
                )
                entrants.append(entrant)
    return entrants
