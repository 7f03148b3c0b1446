"""One instance of a model, in its worker. It answers with the code that an export ships."""

import gc
import importlib
import itertools
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from photofinish.loading.user_files import set_import_path
from photofinish.measure.memory import start_meter
from photofinish.measure.outputs import stacked
from photofinish.quality.distances import output_error
from photofinish.results.schema import Memory
from photofinish.scenarios.capacity.calls import Service

MIN_CHECKED_REQUESTS = 32


class Instance:
    """Holds the requests, so that a batch reaches it as their indices."""

    def __init__(self, service: Service, threads: int, cpus: list[int]) -> None:
        if cpus:
            os.sched_setaffinity(0, cpus)
        torch.set_num_threads(threads)
        kind, _, index = service.device.partition(":")
        if index:
            # An export runs on the first GPU that it can see.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[int(index)] if visible else index
            )
        set_import_path(service.import_path)
        self._service, self._threads = service, threads
        self._items: list[Any] = pickle.loads(service.requests.read_bytes())
        self._meter = start_meter(torch.device(kind))

    def load(self) -> tuple[int, dict[str, Any]]:
        """Loads the export. Returns the number of requests, and how a client sends one."""
        sys.path.insert(0, str(self._service.export))
        sys.modules.pop("predict", None)
        predict = importlib.import_module("predict")
        self._predictor = predict.Predictor(self._threads)
        self._examples = predict.examples_of(self._items) if self._service.model_only else []
        # A full garbage collection would otherwise walk the whole model in the middle of a request.
        gc.freeze()
        return len(self._items), _form_of(self._items[0])

    def answer(self, requests: Sequence[int]) -> bytes:
        """Returns a batch's answers, pickled, since the load generator has no use for them."""
        if self._examples:
            examples = [each for index in requests for each in self._examples[index]]
            return pickle.dumps(self._predictor.run_examples(examples))
        return pickle.dumps(self._predictor.predict([self._items[index] for index in requests]))

    def error_of_short_batches(self, batch_size: int) -> float:
        """Returns the output error of partly filled batches against full ones."""
        count = max(MIN_CHECKED_REQUESTS // batch_size, 1) * batch_size
        items = list(itertools.islice(itertools.cycle(self._items), count))
        sizes, remaining = itertools.cycle(range(1, batch_size)), iter(items)
        batches = itertools.takewhile(bool, (list(itertools.islice(remaining, n)) for n in sizes))
        short = zip(*map(self._predictor, batches), strict=True)
        rows = ([np.asarray(row) for batch in output for row in batch] for output in short)
        # An output of the batch as a whole has no row for each request, and is left out.
        pairs = zip(rows, self._predictor(items), strict=True)
        errors = (output_error(stacked(a), stacked(b)) for a, b in pairs if len(a) == len(b))
        return max(errors, default=0.0)

    def memory(self) -> Memory:
        return self._meter.read()


def _form_of(item: Any) -> dict[str, Any]:
    """Tells how a client would send this request: as a file, as arrays, or as plain JSON."""
    names_a_file = isinstance(item, str | os.PathLike) and os.path.isfile(item)  # noqa: PTH113
    if names_a_file or hasattr(item, "getpixel"):
        return {"request_kind": "file"}
    if isinstance(item, Mapping) and all(hasattr(each, "shape") for each in item.values()):
        arrays = {name: np.asarray(each) for name, each in item.items()}
        forms = {name: [str(each.dtype), list(each.shape)] for name, each in arrays.items()}
        return {"request_kind": "arrays", "request_arrays": forms}
    return {"request_kind": "arrays" if hasattr(item, "shape") else "json"}
