"""Tries the model as it was given, to learn what its rows must allow for."""

import itertools
from pathlib import Path

import torch

from photofinish.datasets import samples
from photofinish.datasets.store import Store, preprocessed, readable, write_store
from photofinish.errors import one_line
from photofinish.loading import modules
from photofinish.loading.builder import Original, type_names
from photofinish.loading.sampling import Chosen
from photofinish.scenarios.inference.export_check import keep_expected_outputs
from photofinish.scenarios.inference.padding import find_padding, padding_of_tokens
from photofinish.scenarios.inference.reference import (
    Reference,
    narrowing_error,
    save_reference,
    take_reference,
)
from photofinish.scenarios.inference.specs import Behaviour, Layout
from photofinish.scenarios.scenario import Preparation


def study(
    original: Original, chosen: Chosen, inputs: Store, layout: Layout, preparation: Preparation
) -> tuple[Reference | None, Behaviour, str | None]:
    """Takes the reference. Also gives the model's behaviour, and why FP32 fails it if it does."""
    request, folder = preparation.request, preparation.folder
    given, module = original.module, chosen.model.module
    encodes_itself = layout.shape or layout.decodes or layout.counted
    exact = (None if encodes_itself else _exact_inputs(chosen, folder)) or inputs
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
    if preparation.for_export and not fault:
        keep_expected_outputs(given, reference, exact, layout, fixed or sizes[0], folder)
    behaviour = Behaviour(
        batch_size=len(next(iter(reference.batches[0].values()))),
        noise=reference.noise,
        keeps_state=reference.keeps_state,
        precision=reference.precision,
        padding=padding_of_tokens(inputs, layout)
        if inputs.free
        else find_padding(module, inputs, reference.outputs),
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
