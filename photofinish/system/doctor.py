"""Reports which models and variants exist, and which of them can run on this machine.

These functions import torch and the plug-ins, so the parent process calls them in a worker.
"""

import json
from collections.abc import Sequence

from tabulate import tabulate

from photofinish import registry
from photofinish.interfaces import ONLY_GENERATES, Backend, Variant
from photofinish.storage.paths import cache_folder
from photofinish.system import machine

NO_GENERATION = "this backend does not generate text; `photofinish list` shows those that do"


def why_unavailable(name: str, device: str, generates: bool = False) -> str | None:
    """Return why the named variant cannot run a forward pass, or generate, on the device."""
    return why_unable(*registry.variants()[name], device, generates)


def why_unable(backend: Backend, variant: Variant, device: str, generates: bool) -> str | None:
    if generates and not (backend.decoding or backend.engine):
        return NO_GENERATION
    if variant.only_generates and not generates:
        return ONLY_GENERATES
    kind = device_type(device)
    if kind not in variant.devices:
        reason = f"it runs on {' or '.join(variant.devices)} only"
        absent = machine.missing_device(variant.devices[0])
        return f"{reason}, and {absent}" if absent else f"{reason}, not on {kind}"
    check = backend.engine.unavailable if generates and backend.engine else backend.unavailable
    return machine.missing_device(device) or (check(variant, kind) if check else None)


def device_type(device: str) -> str:
    return device.partition(":")[0]


def listing() -> str:
    """Return the tables of models and variants, as text."""
    models = [(each.name, ", ".join(each.aliases), each.about) for each in registry.models()]
    variants = [
        (
            name,
            ", ".join(variant.devices),
            ", ".join(variant.default_on),
            (", ".join(variant.generates_on) or "if asked")
            if backend.decoding or backend.engine
            else "no",
        )
        for name, (backend, variant) in registry.variants().items()
    ]
    return "\n\n".join(
        [
            _table(models, ["model", "also", "what it is"]),
            _table(variants, ["variant", "runs on", "by default on", "generates on"]),
        ]
    )


def names() -> str:
    """Return, as JSON, what the parent needs to know about the plug-ins and this machine."""
    models = {
        alias.lower(): (each.name, bool(each.language))
        for each in registry.models()
        if not each.matches
        for alias in (each.name, *each.aliases)
    }
    fields = ("name", "precision", "devices", "default_on", "generates_on", "only_generates")
    variants = [{key: getattr(v, key) for key in fields} for _, v in registry.variants().values()]
    auto = "cpu" if machine.missing_device("cuda") else "cuda"
    entries = [each.name for each in registry.models()]
    return json.dumps(
        {"models": models, "model_entries": entries, "variants": variants, "auto": auto}
    )


def diagnosis() -> str:
    """Return the text of `photofinish doctor`: this machine, and the state of each variant."""
    found = machine.describe("cuda")
    facts = [
        ("system", found.system),
        ("CPU", f"{found.cpu}, {found.cores} usable cores ({', '.join(found.cpu_features)})"),
        ("GPU", found.gpu or f"none: {machine.missing_device('cuda')}"),
        ("cache", str(cache_folder())),
        *found.versions.items(),
    ]
    checks = [
        (name, device, why_unavailable(name, device, variant.only_generates) or "ready")
        for name, (_, variant) in registry.variants().items()
        for device in variant.devices
        if device == "cpu" or found.gpu or variant.devices == (device,)
    ]
    parts = [_table(facts, ["this machine", ""]), _table(checks, ["variant", "device", "state"])]
    if {"onnxruntime", "onnxruntime-gpu"} <= set(found.versions):
        parts.append(
            "onnxruntime and onnxruntime-gpu overwrite each other's files: "
            "`pip uninstall onnxruntime onnxruntime-gpu`, then install one of them."
        )
    return "\n\n".join(parts)


def _table(rows: Sequence[Sequence[object]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)
