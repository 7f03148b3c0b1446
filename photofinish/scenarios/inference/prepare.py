"""Work done once, in a worker: build a model and preprocess its data."""

import dataclasses
import inspect
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from photofinish.datasets import samples
from photofinish.datasets.preprocessing import Images
from photofinish.datasets.store import Store, preprocessed, readable, write_store
from photofinish.errors import InputError, one_line
from photofinish.interfaces import CALIBRATION_METHODS, Model
from photofinish.loading import modules, pickling, signatures, sources
from photofinish.loading.builder import Original, build_with_original, type_names
from photofinish.loading.fingerprint import fingerprint
from photofinish.loading.graph_models import OnnxFile
from photofinish.loading.sampling import Chosen, choose, class_weights
from photofinish.loading.settings import current_settings
from photofinish.loading.state import kept_state
from photofinish.request import Request
from photofinish.results.schema import Machine
from photofinish.scenarios.inference.export_check import keep_expected_outputs
from photofinish.scenarios.inference.export_files import keep_preprocessing
from photofinish.scenarios.inference.padding import find_padding
from photofinish.scenarios.inference.pruning import prune
from photofinish.scenarios.inference.reference import (
    Reference,
    narrowing_error,
    save_reference,
    take_reference,
)
from photofinish.scenarios.inference.specs import MODULE_FILE, Behaviour, Prepared
from photofinish.scenarios.inference.variants import baseline_of, plan_variants
from photofinish.scenarios.inference.workload import read_batch
from photofinish.storage import cache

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
    model, source, original = build_with_original(name, request)
    code = modules.code_hash(model.module, set(sys.modules) - imported_before)
    planned_variants = plan_variants(model, request.backends, devices)
    calibrate = any(each.calibrated and not each.unavailable for each in planned_variants)
    structure = fingerprint(model.module, model.module.parameters())
    with kept_state(model.module):
        chosen = choose(model, request, calibrate, folder, source)
    model = chosen.model

    inputs, scored, labels, calibration = _stores(chosen, request, folder)
    if calibration is None:
        planned_variants = [
            dataclasses.replace(each, unavailable=each.unavailable or NO_CALIBRATION)
            if each.calibrated
            else each
            for each in planned_variants
        ]
    reference, behaviour, refusal = _study(original, chosen, inputs, request, folder, for_export)
    if refusal:
        planned_variants = [
            dataclasses.replace(each, unavailable=refusal) for each in planned_variants
        ]
    output_names = reference.output_names if reference else []
    if for_export:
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
        "scores_output": chosen.scores_output,
        "preprocessing": assumed and str(model.preprocess),
        "classes": chosen.assumed,
        "unreadable": sources.named_faults(unreadable),
    }
    params |= {key: value for key, value in remarks.items() if value}
    notes = [*chosen.notes, *(f"Left out {each}" for each in unreadable)]
    notes += [f"{len(unreadable)} example(s) cannot be read."] * bool(unreadable)
    notes += [f"Images get: {model.preprocess}; see --mean, --std and --crop-share."] * assumed
    if original.in_training:
        notes.append(f"{name} is in training mode; a copy in eval mode is measured.")
    if original.module is not model.module:
        notes.append(f"The baseline is {params['baseline']}.")
    # Files and weights do not show all that decides the outputs, so these belong in the key too.
    behaves = fingerprint([current_settings(), reference and reference.outputs, copied])
    hardware = dataclasses.replace(machine, cores=None)
    prepared = Prepared(
        name=name,
        module_file=module_file,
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
        calibration=calibration,
        calibration_methods=request.calibration_methods,
        planned_variants=planned_variants,
        params=params,
        notes=notes,
    )
    return prepared if request.prune is None else _with_pruned(prepared, flat, request)


def _study(
    original: Original,
    chosen: Chosen,
    inputs: Store,
    request: Request,
    folder: Path,
    for_export: bool,
) -> tuple[Reference | None, Behaviour, str | None]:
    """Takes the reference. Also gives the model's behaviour, and why FP32 fails it if it does."""
    given, module = original.module, chosen.model.module
    exact = _exact_inputs(chosen, folder) or inputs
    sizes = request.batch_sizes if isinstance(request.batch_sizes, tuple) else ()
    fixed = chosen.model.batch_size
    try:
        reference = take_reference(
            given, module, exact, [fixed] if fixed else [2, *sorted(sizes)[:1]]
        )
    except Exception as cause:
        warning = (
            f"The model as given could not be tried on the CPU ({one_line(cause, 150)}), so "
            "nothing shows that the baseline gives its answers."
        )
        return None, Behaviour(warnings=[warning]), None
    save_reference(reference, folder)
    warnings, refusal = list(reference.warnings), None
    error, fault = narrowing_error(reference, given, module, exact, folder)
    taken = (each.dtype for each in reference.batches[0].values() if each.is_floating_point())
    types = type_names({*modules.float_types(given), *taken} - {torch.float32})
    if fault:
        refusal = (
            f"the model computes in {types}, and every variant starts from FP32, where {fault}; "
            f"run the model as it is, or do the steps that need {types} before it"
        )
    elif error and "float64" in types:
        warnings.append(
            f"The model computes in {types}, and every variant in FP32 or less. FP32 has an output "
            f"error of {error:.2g} on these examples, and may lose more on other inputs."
        )
    if for_export and not fault:
        keep_expected_outputs(given, reference, exact, sizes[0], folder)
    behaviour = Behaviour(
        noise=reference.noise,
        keeps_state=reference.keeps_state,
        precision=reference.precision,
        padding=find_padding(module, inputs, reference.outputs),
        warnings=warnings,
    )
    return reference, behaviour, refusal


def _exact_inputs(chosen: Chosen, folder: Path) -> Store | None:
    """Stores the inputs a second time if they come in float64, which FP32 would round."""
    model, items = chosen.model, chosen.scored.items
    first = preprocessed([next(readable(items, {}))] * 2, model.preprocess, exact=True)
    if all(each.dtype != "float64" for each in first.values()):
        return None
    every = itertools.chain(items, samples.probes(model.task))
    return write_store(folder / "exact-inputs", every, model.preprocess, exact=True)[0]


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
    return cache.digest_files(Path(inspect.getfile(each)) for each in wrappers)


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
    pickling.save(flat, file)
    pruned = dataclasses.replace(
        prepared,
        module_file=file,
        artifact_key=cache.digest(prepared.artifact_key, modules.weights_hash(flat)),
        params=prepared.params | {"pruning": f"{share * 100:g}% {request.prune_method}"},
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
