"""A run's first steps, in a worker: it checks the request and sends each model to its scenario."""

import os
import re

from photofinish import registry
from photofinish.datasets.locations import check_exists
from photofinish.loading.builder import language_model
from photofinish.request import Request
from photofinish.results.schema import Machine
from photofinish.scenarios.scenario import Preparation, Prepared
from photofinish.scenarios.table import SCENARIOS
from photofinish.system.machine import describe, missing_device


def check(request: Request) -> tuple[list[str], list[str], Machine]:
    """Refuses unknown names before anything is measured. Gives the models, devices and machine."""
    os.chdir(request.folder or ".")
    scenario = SCENARIOS[request.scenario]
    unlisted = request.live or request.models == (scenario.default_model,)
    names = [name if unlisted else registry.find_model(name)[0] for name in request.models]
    scenario.check_variants(request, registry.variants())
    for data in filter(None, (request.data, request.calibration_data)):
        check_exists(data)
    devices = list(dict.fromkeys(_resolve(device) for device in request.devices))
    gpu = next((device for device in devices if device != "cpu"), None)
    return list(dict.fromkeys(names)), devices, describe(gpu)


def prepare(preparation: Preparation) -> Prepared:
    request = preparation.request
    os.chdir(request.folder or ".")
    scenario = SCENARIOS[request.scenario]
    if scenario.for_language_models and language_model(preparation.name, request):
        scenario = SCENARIOS[scenario.for_language_models]
    return scenario.prepare(preparation)


def _resolve(device: str) -> str:
    if device == "auto":
        return "cpu" if missing_device("cuda") else "cuda"
    return re.sub(":0+$", "", device)
