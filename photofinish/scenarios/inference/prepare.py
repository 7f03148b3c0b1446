"""Builds a model and preprocesses its data. This happens once for each model, in a worker."""

import dataclasses
import inspect
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from photofinish import registry
from photofinish.datasets import samples
from photofinish.datasets.preprocessing import Images
from photofinish.datasets.store import Store, write_store
from photofinish.errors import InputError
from photofinish.interfaces import CALIBRATION_METHODS, Model
from photofinish.loading import modules, pickling, signatures, sources
from photofinish.loading.builder import Original, build_with_original, type_names
from photofinish.loading.fingerprint import fingerprint
from photofinish.loading.graph_models import OnnxFile
from photofinish.loading.sampling import Chosen, choose, class_weights
from photofinish.loading.settings import current_settings
from photofinish.loading.state import kept_state
from photofinish.request import Request
from photofinish.results.schema import LENGTHS
from photofinish.scenarios.inference.behaviour import study
from photofinish.scenarios.inference.export_files import keep_preprocessing
from photofinish.scenarios.inference.plan import pruning_of
from photofinish.scenarios.inference.pruning import prune
from photofinish.scenarios.inference.specs import MODULE_FILE, Prepared
from photofinish.scenarios.inference.variants import baseline_of, plan_variants
from photofinish.scenarios.inference.workload import read_batch
from photofinish.scenarios.scenario import Preparation
from photofinish.storage import cache

NO_CALIBRATION = "no example can be spared to calibrate on; give more, or --calibration-data"


def prepare(preparation: Preparation) -> Prepared:
    name, request, folder = preparation.name, preparation.request, preparation.folder
    _refuse_options_of_generation(name, request)
    metric = request.metric and registry.find_metric(request.metric)
    torch.set_num_threads(preparation.machine.cores or 1)
    imported_before = set(sys.modules)
    model, source, original = build_with_original(name, request)
    code = modules.code_hash(model.module, set(sys.modules) - imported_before)
    planned_variants = plan_variants(model, request.backends, preparation.devices)
    calibrate = any(each.calibrated and not each.unavailable for each in planned_variants)
    structure = fingerprint(model.module, model.module.parameters())
    with kept_state(model.module):
        chosen = choose(model, request, calibrate, folder, source)
    model = chosen.model

    inputs, scored, labels, calibration = _stores(chosen, request, folder)
    if metric and labels is None:
        raise InputError(
            f"--metric needs trained weights and labels, and {name} lacks them; give --data"
        )
    if calibration is None:
        planned_variants = [
            dataclasses.replace(each, unavailable=each.unavailable or NO_CALIBRATION)
            if each.calibrated
            else each
            for each in planned_variants
        ]
    reference, behaviour, refusal = study(original, chosen, inputs, preparation)
    if refusal:
        planned_variants = [
            dataclasses.replace(each, unavailable=refusal) for each in planned_variants
        ]
    output_names = reference.output_names if reference else []
    if preparation.for_export:
        keep_preprocessing(model, chosen.scored.items, output_names, folder)
    module_file = folder / MODULE_FILE
    copied = reference.changed_inputs if reference else []
    flat = modules.Flat(model.module, list(inputs.fields), output_names, copied).eval()
    pickling.save(flat, module_file)
    weights, code = modules.weights_hash(model.module), cache.digest(code, structure)
    unreadable = [*chosen.unreadable, *inputs.unreadable.values()]
    unreadable += calibration.unreadable.values() if calibration else ()
    unreadable = sources.from_here(unreadable)
    params: dict[str, object] = {
        "weights": weights,
        "code": code,
        "data": cache.digest(inputs.digest, labels),
        "items": _items_hash(chosen.scored.items),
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
        "calibration_data": calibration and calibration.digest,
        "baseline": _about_baseline(model, original),
        "outputs": request.outputs,
        "metric": metric and metric.name,
        "scores_output": chosen.scores_output,
        "preprocessing": assumed and str(model.preprocess),
        "classes": chosen.assumed,
        "unreadable": sources.named_faults(unreadable),
    }
    params |= {key: value for key, value in remarks.items() if value}
    notes = [*chosen.notes, *(f"Left out {each}" for each in unreadable)]
    if unreadable:
        notes.append(f"{len(unreadable)} example(s) cannot be read.")
    if assumed:
        notes.append(f"Images get: {model.preprocess}; see --mean, --std and --crop-share.")
    if original.in_training:
        notes.append(f"{name} is in training mode; a copy in eval mode is measured.")
    if original.module is not model.module:
        notes.append(f"The baseline is {params['baseline']}.")
    # Files and weights do not show all that decides the outputs, so these belong in the key too.
    behaves = fingerprint([current_settings(), reference and reference.outputs, copied])
    hardware = dataclasses.replace(preparation.machine, cores=None)
    prepared = Prepared(
        name=name,
        module_file=module_file,
        module_bytes=module_file.stat().st_size,
        import_path=sys.path,
        artifact_key=cache.digest(
            weights, code, behaves, inputs.fields, vars(hardware), model.batch_size, _wrapper_code()
        ),
        baseline=baseline_of(model),
        fixed_batch_size=model.batch_size,
        inputs=inputs,
        scored=scored,
        labels=labels,
        weights=class_weights(labels, chosen.class_counts)
        if labels and chosen.class_counts
        else None,
        reference=reference.sketches if reference else [],
        behaviour=behaviour,
        classifies=model.classifies,
        scores_output=chosen.scores_output,
        pickled_metric=cloudpickle.dumps(metric) if metric else None,
        calibration=calibration,
        calibration_methods=request.calibration_methods,
        planned_variants=planned_variants,
        params=params,
        notes=notes,
    )
    return prepared if request.prune is None else _with_pruned(prepared, flat, request)


def _refuse_options_of_generation(name: str, request: Request) -> None:
    """They are let through where the command also names a model that may generate text."""
    others = (registry.find_model(each)[1] for each in request.models if each != name)
    mixed = len(request.models) > 1 and any(entry.language for entry in others)
    if not mixed and (flags := request.flags_among([*LENGTHS, "baseline"])):
        raise InputError(
            f"{name} does not generate text, as a causal or encoder-decoder model of Transformers "
            f"does by its Hub id or folder; leave out {', '.join(flags)}"
        )


def _items_hash(items: Sequence[Any]) -> str:
    """Hashes the examples as the user has them, before any preprocessing and in any order."""

    def hash_of(item: Any) -> str:
        if isinstance(item, Path):
            return cache.digest_files([item]) if os.access(item, os.R_OK) and item.is_file() else ""
        return fingerprint(item)

    return cache.digest(sorted(map(hash_of, items)))


def _wrapper_code() -> str:
    """Cached artifacts hold photofinish's wrappers, by pickle or by trace."""
    wrappers = (modules, pickling, signatures)
    files = [Path(inspect.getfile(each)) for each in wrappers]
    return cache.digest_files([*files, files[0].with_name("attention_masks.py")])


def _stores(
    chosen: Chosen, request: Request, folder: Path
) -> tuple[Store, int, list[int] | None, Store | None]:
    """Stores the inputs. Also gives how many are scored, their labels and the calibration store."""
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
    pickling.save(flat, file)
    pruned = dataclasses.replace(
        prepared,
        module_file=file,
        artifact_key=cache.digest(prepared.artifact_key, modules.weights_hash(flat)),
        params=prepared.params | {"pruning": pruning_of(request)},
        facts=facts,
    )
    return dataclasses.replace(prepared, pruned=pruned)


def _about_baseline(model: Model, original: Original) -> str | None:
    """Describes a baseline that is not the user's Python module as it was given."""
    if original.module is not model.module:
        types = type_names(modules.float_types(original.module))
        return f"{baseline_of(model)}, an FP32 copy that is checked against the model in {types}"
    kinds = {
        OnnxFile: "the file's own graph in ONNX Runtime",
        torch.jit.ScriptModule: "the TorchScript as it was given",
        torch.fx.GraphModule: "the exported graph, run operator by operator",
    }
    held = (model.module, *model.module.children())
    found = (text for kind, text in kinds.items() if any(isinstance(e, kind) for e in held))
    return next((f"{baseline_of(model)}, {text}" for text in found), None)
