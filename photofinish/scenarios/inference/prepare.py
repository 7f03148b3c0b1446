"""Builds a model and preprocesses its data. This happens once for each model, in a worker."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from photofinish import registry
from photofinish.datasets.preprocessing import Images
from photofinish.errors import InputError
from photofinish.interfaces import CALIBRATION_METHODS, Model
from photofinish.loading import modules, pickling, signatures, sources
from photofinish.loading.builder import Original, build_with_original, type_names, with_shape
from photofinish.loading.fingerprint import fingerprint
from photofinish.loading.graph_models import OnnxFile
from photofinish.loading.sampling import Chosen, class_weights
from photofinish.loading.settings import current_settings
from photofinish.loading.state import kept_state
from photofinish.request import PlannedVariant, Request
from photofinish.results.schema import LENGTHS
from photofinish.scenarios.candidates import open_candidates, planned_candidates
from photofinish.scenarios.inference import requests
from photofinish.scenarios.inference.behaviour import study
from photofinish.scenarios.inference.encoding import encoding_for, returns_a_dictionary_each
from photofinish.scenarios.inference.error_limit import max_calibration_error
from photofinish.scenarios.inference.export_files import keep_preprocessing, keep_requests
from photofinish.scenarios.inference.plan import pruning_of
from photofinish.scenarios.inference.pruning import prune
from photofinish.scenarios.inference.scorers import choose_metrics
from photofinish.scenarios.inference.specs import MODULE_FILE, Prepared
from photofinish.scenarios.inference.stores import Stores, sorted_by_length, write_stores
from photofinish.scenarios.inference.task_data import FoundTask, choose_with_task, for_outputs
from photofinish.scenarios.inference.variants import (
    baseline_of,
    need_for_calibration,
    plan_variants,
)
from photofinish.scenarios.inference.workload import read_batch
from photofinish.scenarios.scenario import Preparation
from photofinish.storage import cache

NO_CALIBRATION = "no example can be spared to calibrate on; give more, or --calibration-data"


def prepare(preparation: Preparation) -> Prepared:
    name, request, folder = preparation.name, with_shape(preparation.request), preparation.folder
    _refuse_options_of_generation(name, request)
    torch.set_num_threads(preparation.machine.cores or 1)
    candidates = open_candidates(request)
    imported_before = set(sys.modules)
    model, source, original = build_with_original(name, request)
    code = modules.code_hash(model.module, set(sys.modules) - imported_before)
    planned = plan_variants(model, request.backends, preparation.devices)
    planned += planned_candidates(candidates, preparation.devices)
    calibrate = need_for_calibration(planned, request)
    structure = fingerprint(model.module, model.module.parameters())
    with kept_state(model.module):
        chosen, found = choose_with_task(model, request, calibrate, folder, source)
    about_baseline, model = _about_baseline(chosen.model, original), chosen.model
    if returns_a_dictionary_each(model, chosen.scored.items):
        model, original = _counted(model, original)
    encoding = encoding_for(model, found, request)
    chosen = dataclasses.replace(chosen, model=(model := encoding.model))
    if request.sort_by_length:
        chosen, found = sorted_by_length(chosen, found, encoding)

    stores = write_stores(chosen, encoding, request, calibrate is True, folder)
    inputs, scored = stores.inputs, sum(stores.windows)
    labels = None if chosen.scored.labels is None else stores.of_kept(chosen.scored.labels)
    labels = labels and list(map(int, labels))
    reference, behaviour, refusal = study(original, chosen, inputs, encoding.layout, preparation)
    if reference and reference.outputs:
        found = for_outputs(found, reference.outputs[0])
    output_names = reference.output_names if reference else []
    if preparation.for_export:
        keep_preprocessing(model, found, chosen.scored.items, output_names, folder)
    if preparation.keeps_requests:
        keep_requests(stores.of_kept(chosen.scored.items), inputs.example_bytes, folder)
    module_file = folder / MODULE_FILE
    copied = reference.changed_inputs if reference else []
    flat = modules.Flat(model.module, list(inputs.fields), output_names, copied).eval()
    pickling.save(flat, module_file)
    weights, code = modules.weights_hash(model.module), cache.digest(code, structure)
    # Files and weights do not show all that decides the outputs, so these belong in the key too.
    behaves = fingerprint([current_settings(), reference and reference.outputs, copied])
    hardware = dataclasses.replace(preparation.machine, cores=None)
    shapes = inputs.fields, model.batch_size, bool(inputs.free)
    # The user's metric is imported last, so that it is no part of the model.
    import_path = list(sys.path)
    items = chosen.scored.items
    scoring = choose_metrics(name, request, found, items, stores, labels is not None, folder)

    params = {"weights": weights, "code": code, **_data_params(chosen, found, stores, labels)}
    restricted = (
        stores.calibration
        and stores.needs_calibration
        and request.calibration_methods != CALIBRATION_METHODS
    )
    remarks = {
        "calibration_methods": restricted and list(request.calibration_methods),
        "baseline": about_baseline,
        "outputs": request.outputs,
        "steps": request.steps,
        "lengths": requests.described(inputs, scored, request.sort_by_length),
        "candidates": {key: each.variant.options["digest"] for key, each in candidates.items()},
        **scoring.params,
    }
    params |= {key: value for key, value in remarks.items() if value}
    notes = _notes(chosen, stores, params, uses_targets=bool(scoring.metrics))
    notes += filter(None, [encoding.note])
    if original.in_training:
        notes.append(f"{name} is in training mode; a copy in eval mode is measured.")
    if original.module is not model.module:
        notes.append(f"The baseline is {params['baseline']}.")
    prepared = Prepared(
        name=name,
        module_file=module_file,
        module_bytes=module_file.stat().st_size,
        import_path=import_path,
        artifact_key=cache.digest(weights, code, behaves, shapes, vars(hardware), _wrapper_code()),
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
        classifies=False if scoring.metrics else model.classifies,
        scores_output=chosen.scores_output,
        pickled_metric=scoring.pickled_metric,
        metrics=scoring.metrics,
        layout=encoding.layout,
        candidates=candidates,
        calibration=stores.calibration,
        calibration_methods=request.calibration_methods,
        planned_variants=[_if_possible(each, stores, refusal) for each in planned],
        params=params,
        notes=notes,
    )
    limit = max_calibration_error(prepared, request)
    prepared = dataclasses.replace(prepared, max_calibration_error=limit)
    return prepared if request.prune is None else _with_pruned(prepared, flat, request)


def _counted(model: Model, original: Original) -> tuple[Model, Original]:
    module = signatures.Counted(model.module).eval()
    given = module if original.module is model.module else signatures.Counted(original.module)
    counted = dataclasses.replace(model, module=module, classifies=False)
    return counted, dataclasses.replace(original, module=given)


def _if_possible(planned: PlannedVariant, stores: Stores, refusal: str | None) -> PlannedVariant:
    lacking = NO_CALIBRATION if planned.calibrated and not stores.calibration else None
    return dataclasses.replace(planned, unavailable=refusal or planned.unavailable or lacking)


def _data_params(
    chosen: Chosen, found: FoundTask, stores: Stores, labels: list[int] | None
) -> dict[str, Any]:
    """Describes the model's data, and how it is read."""
    model, inputs, calibration = chosen.model, stores.inputs, stores.calibration
    truths = found.truths and fingerprint(stores.of_kept(found.truths))
    cuts = getattr(
        found.pipeline if hasattr(found.pipeline, "encode") else model.preprocess, "cuts", None
    )
    assumed = isinstance(model.preprocess, Images) and model.classifies is None
    remarks = {
        "pipeline": found.task and found.task.name,
        "cut": cuts and sum(map(cuts, stores.of_kept(chosen.scored.items))),
        "calibration_data": stores.needs_calibration and calibration and calibration.digest,
        "scores_output": chosen.scores_output,
        "preprocessing": assumed and str(model.preprocess),
        "classes": chosen.assumed,
        "unreadable": sources.named_faults(_unreadable(chosen, stores)),
    }
    return {
        "data": cache.digest(inputs.digest, labels or truths),
        "items": _items_hash(chosen.scored.items),
        "checkpoint": model.checkpoint,
        "random_weights": model.random_weights,
        "task": model.task,
        "labelled": labels is not None or found.in_its_form,
        "dataset": chosen.scored.name,
        "input_shapes": {name: list(shape) for name, (_, shape) in inputs.fields.items()},
        "calibration": chosen.calibration.name if calibration and chosen.calibration else None,
        **{key: value for key, value in remarks.items() if value},
    }


def _unreadable(chosen: Chosen, stores: Stores) -> list[str]:
    faults = [*chosen.unreadable, *stores.inputs.unreadable.values()]
    faults += stores.calibration.unreadable.values() if stores.calibration else ()
    return sources.from_here(faults)


def _notes(chosen: Chosen, stores: Stores, params: dict[str, Any], uses_targets: bool) -> list[str]:
    outdated = chosen.targets.note if chosen.targets and uses_targets else None
    notes = [each for each in chosen.notes if each != outdated]
    if unreadable := _unreadable(chosen, stores):
        notes += [f"Left out {each}" for each in unreadable]
        notes.append(f"{len(unreadable)} example(s) cannot be read.")
    if assumed := params.get("preprocessing"):
        notes.append(f"Images get: {assumed}; see --mean, --std and --crop-share.")
    return notes


def _refuse_options_of_generation(name: str, request: Request) -> None:
    """They are let through where the command also names a model that may generate text."""
    others = (registry.find_model(each)[1] for each in request.models if each != name)
    mixed = len(request.models) > 1 and any(entry.language for entry in others)
    if not mixed and (flags := request.flags_among([*LENGTHS, "baseline", "prompts"])):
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
