"""Writes the files of an export. This runs in workers."""

import inspect
import itertools
import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import cloudpickle
import torch

from photofinish.datasets import free_shapes
from photofinish.datasets.images import as_rgb
from photofinish.datasets.labels import class_names
from photofinish.datasets.preprocessing import TOKENIZER_SOURCE
from photofinish.datasets.store import decoded, readable
from photofinish.errors import ExportWarning, InputError
from photofinish.interfaces import Model, Shapes
from photofinish.loading.pickling import own_code_included
from photofinish.results.schema import Machine, Row
from photofinish.scenarios.export_facts import write_facts, write_loader, write_readme
from photofinish.scenarios.inference import requests, workload
from photofinish.scenarios.inference.encoding import encoded_or_fault
from photofinish.scenarios.inference.export_check import write_batches
from photofinish.scenarios.inference.specs import CHECKED_EXAMPLES, RowSpec
from photofinish.scenarios.inference.task_data import FoundTask
from photofinish.scenarios.scenario import REQUESTS_FILE, Draft

TEMPLATE = Path(__file__).with_name("predict.py.in")
MAX_KEPT_REQUESTS = 10_000
BATCHING = (
    *(free_shapes.size_of, free_shapes.padded_size, free_shapes.collate),
    *(free_shapes.unbatched, free_shapes.without_padding),
)
PICKLED_PREPROCESS = '''
import pickle


def preprocess(items):
    """The model's own function. Like any pickle, it is code: load only one that you trust."""
    made = pickle.loads((HERE / "preprocess.pkl").read_bytes())(items)
    floats = {name for name, each in made.items() if "float" in str(getattr(each, "dtype", ""))}
    made = {k: v.float() if k in floats and hasattr(v, "float") else v for k, v in made.items()}
    return {k: np.asarray(v, np.float32 if k in floats else None) for k, v in made.items()}
'''
READERS = {
    "image": f'''
from PIL import Image, ImageOps


{inspect.getsource(as_rgb)}

def inputs_of(items):
    """Each item is an image file's path, or a Pillow image."""
    images = (each if isinstance(each, Image.Image) else Image.open(each) for each in items)
    return preprocess([as_rgb(image) for image in images])
''',
    "text": "\ninputs_of = preprocess\n",
    "tensor": "\ninputs_of = preprocess\n",
}


def keep_preprocessing(
    model: Model, found: FoundTask, items: Sequence[Any], output_names: list[str], folder: Path
) -> None:
    """Stores the model's preprocessing, pipeline and labels, and items to try them on."""
    (kept := folder / "preprocessing").mkdir()
    source = f"OUTPUTS = {output_names!r}\n"
    if not hasattr(found.pipeline, "encode"):
        source += _preprocess_source(model, kept) + READERS[model.task]
    (folder / "preprocess.txt").write_text(source + _pipeline_source(found, kept), "utf-8")
    some = list(itertools.islice(readable(items, {}), CHECKED_EXAMPLES))
    if hasattr(found.pipeline, "encode"):
        some = [
            item for item in some if not isinstance(encoded_or_fault(found.pipeline, item), str)
        ]
    if model.classes and model.classifies is not False:
        names = json.dumps(class_names(model.classes), indent=0, ensure_ascii=False)
        (kept / "labels.json").write_text(names + "\n", "utf-8")
    with own_code_included():
        (folder / "items.pkl").write_bytes(cloudpickle.dumps(some))


def keep_requests(items: Sequence[Any], example_bytes: int, folder: Path) -> None:
    """Stores as many items as a worker may hold. A file stays one, since decoding it takes time."""
    count = max(requests.MAX_STAGED_BYTES // example_bytes, requests.MIN_REQUESTS)
    some = itertools.islice(items, 0, None, math.ceil(len(items) / min(count, MAX_KEPT_REQUESTS)))
    kept = [each.absolute() if isinstance(each, Path) else decoded(each) for each in some]
    with own_code_included():
        (folder / REQUESTS_FILE).write_bytes(cloudpickle.dumps(kept))


def _preprocess_source(model: Model, folder: Path) -> str:
    if hasattr(model.preprocess, "export"):
        return model.preprocess.export(folder)
    with own_code_included():
        (folder / "preprocess.pkl").write_bytes(cloudpickle.dumps(model.preprocess))
    return PICKLED_PREPROCESS


def _pipeline_source(found: FoundTask, folder: Path) -> str:
    """Gives the source of the very class that turned the row's outputs into answers."""
    if not found.task:
        return "\nPIPELINE = None\n"
    kind, start = type(found.pipeline), f"\nfrom dataclasses import dataclass\n{found.task.imports}"
    values = {name: repr(value) for name, value in vars(found.pipeline).items()}
    if tokenizer := getattr(found.pipeline, "tokenizer", None):
        tokenizer.save(str(folder / "tokenizer.json"))
        start, values["tokenizer"] = start + TOKENIZER_SOURCE, "TOKENIZER"
    arguments = "".join(f"\n    {name}={value}," for name, value in values.items())
    sources = _sources([*found.task.helpers, kind])
    return f"{start}\n\n{sources}\n\nPIPELINE = {kind.__name__}({arguments}\n)\n"


def _sources(definitions: Sequence[Any]) -> str:
    return "\n\n".join(map(inspect.getsource, definitions))


def _layout_fields(spec: RowSpec, shapes: Shapes) -> dict[str, str]:
    """Gives the template's fields that say how examples are padded."""
    prepared, layout = spec.prepared, spec.prepared.layout
    buckets = (
        [layout.size] if layout.size else requests.buckets_for(prepared, shapes, spec.batch_size)
    )
    typical: free_shapes.Size = ()
    if layout.free:
        first = requests.timed_requests(prepared, spec.batch_size)[0]
        typical = requests.size_of_batch(prepared.inputs, first)
    values = {
        "FREE_AXES": layout.shape.axes if layout.shape else (),
        "FILL": dict(layout.shape.fill) if layout.shape else {},
        "BUCKETS": buckets,
        "LARGEST": buckets[-1] if layout.free and shapes == "fixed" else None,
        "WARM_UP_SIZES": buckets or [typical],
        "TOKEN_AXES": layout.token_axes,
        "COUNTED": layout.counted,
        "SORTS": prepared.params.get("lengths", {}).get("sorted", False),
    }
    return {name: repr(value) for name, value in values.items()}


def pack(spec: RowSpec, artifact: Path, draft: Path, warnings: Sequence[str]) -> Draft:
    """Writes the export's files into the folder `draft`."""
    write_batches(spec)
    backend, target = workload.target_of(spec)
    if backend.export is None:
        raise InputError(f"{spec.variant} cannot be exported; choose another with --backends")
    scratch = spec.prepared.module_file.parent
    shutil.copytree(scratch / "preprocessing", draft)
    torch.set_num_threads(spec.threads)
    with (
        torch.no_grad(),
        catch_warnings(record=True, action="always", category=ExportWarning) as raised,
    ):
        loader = backend.export(artifact, target, draft)
    warnings = [*warnings, *(str(e.message) for e in raised if e.category is ExportWarning)]
    parts = f"{(scratch / 'preprocess.txt').read_text('utf-8')}\n\n{loader}"
    fields = {
        **_layout_fields(spec, target.variant.shapes),
        "BATCHING": _sources(BATCHING).strip(),
        "THREADS": str(spec.threads),
        "BATCH_SIZE": str(spec.batch_size),
        "INPUTS": repr(spec.prepared.inputs.fields),
        "KEEPS_STATE": str(spec.prepared.behaviour.keeps_state),
        "SCORES": str(spec.prepared.scores_output),
    }
    write_loader(draft, TEMPLATE, parts, warnings, fields)
    return Draft(import_path=spec.prepared.import_path, warnings=warnings)


def describe(
    draft: Path, row: Row, measured_on: Machine, built_on: Machine, checked: dict[str, Any]
) -> None:
    pickled = {"module.pt", "preprocess.pkl"} & {each.name for each in draft.iterdir()}
    caution = (
        f"\n\n{' and '.join(sorted(pickled))}: a pickle is code, and needs cloudpickle and the "
        f"Python and libraries that wrote it, here Python {built_on.versions['python']}."
    )
    usage = f"""
```python
from predict import Predictor

predictor = Predictor()  # or Predictor(threads=4)
answers = predictor.predict(items)  # texts, paths of images or clips, or dictionaries of arrays
outputs = predictor(items)
```

The outputs are a list in the order of `predict.OUTPUTS`, and `predictor.named(items)` gives them
by name. Or run `python predict.py ITEM...`. The imports in `predict.py` are all that it needs;
`export.json` has their versions, the measured row and the check.{caution if pickled else ""}
"""
    write_readme(draft, row, measured_on, checked, usage)
    libraries = ("numpy", "pillow", "tokenizers", "cloudpickle")
    write_facts(draft, row, measured_on, built_on, checked, libraries)
