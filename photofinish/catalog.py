"""Questions for the registry and the hardware, which the parent asks through a worker."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from photofinish import machine, registry
from photofinish.datasets.choice import locate
from photofinish.folders import cache_folder
from photofinish.inference.request import Request
from photofinish.results import Machine


def check(request: Request) -> tuple[list[str], list[str], Machine]:
    """Refuses unknown names before anything is measured; gives the models, devices and machine."""
    names = [registry.find_model(name)[0] for name in request.models]
    registry.select_variants(request.backends or ())
    for data in filter(None, (request.data, request.calibration_data)):
        locate(data)
    devices = list(dict.fromkeys(_resolve(device) for device in request.devices))
    gpu = next((device for device in devices if device != "cpu"), None)
    return list(dict.fromkeys(names)), devices, machine.describe(gpu)


def why_unavailable(name: str, device: str) -> str | None:
    backend, variant = registry.variants()[name]
    kind = device_type(device)
    if kind not in variant.devices:
        return f"it runs on {' or '.join(variant.devices)} only, not on {kind}"
    return machine.missing_device(device) or (
        backend.unavailable(variant, kind) if backend.unavailable else None
    )


def device_type(device: str) -> str:
    return device.partition(":")[0]


def listing() -> str:
    models = [(each.name, ", ".join(each.aliases), each.about) for each in registry.models()]
    variants = [
        (name, ", ".join(variant.devices), ", ".join(variant.default_on))
        for name, (_, variant) in registry.variants().items()
    ]
    return "\n\n".join(
        [
            _table(models, ["model", "also", "what it is"]),
            _table(variants, ["variant", "runs on", "by default on"]),
        ]
    )


def diagnosis() -> str:
    found = machine.describe("cuda")
    facts = [
        ("system", found.system),
        ("CPU", f"{found.cpu}, {found.cores} usable cores ({', '.join(found.cpu_features)})"),
        ("GPU", found.gpu or f"none: {machine.missing_device('cuda')}"),
        ("cache", str(cache_folder())),
        *found.versions.items(),
    ]
    checks = [
        (name, device, why_unavailable(name, device) or "ready")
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


def _resolve(device: str) -> str:
    if device == "auto":
        return "cpu" if machine.missing_device("cuda") else "cuda"
    return re.sub(":0+$", "", device)


def _table(rows: Sequence[Sequence[object]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)
