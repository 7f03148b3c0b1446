"""The workers' part of an export: its files, and the check of what they computed."""

import contextlib
import dataclasses
import inspect
import itertools
import json
import pickle
import re
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from photofinish.datasets.images import as_rgb
from photofinish.datasets.labels import class_names
from photofinish.datasets.store import preprocessed, readable
from photofinish.errors import InputError, RowFailure
from photofinish.inference import workload
from photofinish.inference.distances import output_error
from photofinish.inference.modules import named_outputs
from photofinish.inference.plan import arithmetic
from photofinish.inference.portable import own_code_included
from photofinish.inference.prepared import MODULE_FILE, Cell
from photofinish.inference.quality import ERROR_LIMITS
from photofinish.interfaces import Model
from photofinish.measure.stats import digits
from photofinish.report.text import escape, figure
from photofinish.results import Machine, Row

EXPORT_FORMAT = 1
CHECKED_EXAMPLES = 24
# The same artifact in another process may only choose other kernels.
MOST_ERROR_FROM_ROW = 0.1
TEMPLATE = Path(__file__).with_name("predict.py.in")
PICKLED_PREPROCESS = '''
import pickle


def preprocess(items):
    """The model's own function. Like any pickle, it is code: load only one that you trust."""
    made = pickle.loads((HERE / "preprocess.pkl").read_bytes())(items)
    return {name: np.asarray(each) for name, each in made.items()}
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


def keep_preprocessing(model: Model, items: Sequence[Any], folder: Path) -> None:
    """While the model is at hand: its preprocessing and labels, and items to try them on."""
    (kept := folder / "preprocessing").mkdir()
    if hasattr(model.preprocess, "export"):
        source = model.preprocess.export(kept)
    else:
        source = PICKLED_PREPROCESS
        with own_code_included():
            (kept / "preprocess.pkl").write_bytes(cloudpickle.dumps(model.preprocess))
    some = list(itertools.islice(readable(items, {}), CHECKED_EXAMPLES))
    arrays = preprocessed(some[:1] * (model.batch_size or 2), model.preprocess)
    with contextlib.suppress(RuntimeError), torch.no_grad():
        outputs = named_outputs(model.module, {k: torch.from_numpy(a) for k, a in arrays.items()})
        source = f"OUTPUTS = {[name for name, _ in outputs]!r}\n{source}"
    (folder / "preprocess.txt").write_text(source + READERS[model.task], "utf-8")
    if model.classes and model.classifies is not False:
        names = json.dumps(class_names(model.classes), indent=0, ensure_ascii=False)
        (kept / "labels.json").write_text(names + "\n", "utf-8")
    with own_code_included():
        (folder / "items.pkl").write_bytes(cloudpickle.dumps(some))


def pack(cell: Cell, artifact: Path, draft: Path) -> None:
    backend, target = workload.target_of(cell)
    if backend.export is None:
        raise InputError(f"{cell.variant} cannot be exported; choose another with --backends")
    scratch = cell.prepared.module_file.parent
    shutil.copytree(scratch / "preprocessing", draft)
    with torch.no_grad():
        loader = backend.export(artifact, target, draft)
    parts = f"{(scratch / 'preprocess.txt').read_text('utf-8')}\n\n{loader}"
    # Each part brings its own imports, which belong at the top.
    imports = re.compile(r"^(?:import|from) [\w.]+(?: import .*| as \w+)?\n", re.MULTILINE)
    fields = {
        "IMPORTS": "".join(sorted(set(imports.findall(parts)), key=lambda i: (i[0] == "f", i))),
        "BATCH_SIZE": str(cell.batch_size),
        "SCORES": str(cell.prepared.scores_output),
        "PARTS": re.sub(r"\n{4,}", "\n\n\n", imports.sub("", parts)).strip(),
    }
    source = re.sub(r"@(\w+)@", lambda found: fields[found[1]], TEMPLATE.read_text("utf-8"))
    (draft / "predict.py").write_text(source, "utf-8")


@torch.inference_mode()
def verify(cell: Cell, artifact: Path) -> dict[str, Any]:
    """Holds the fresh process's inputs against the run's, and its outputs against the row's own
    function and the unoptimized model.
    """
    prepared = cell.prepared
    inputs, outputs = pickle.loads((prepared.module_file.parent / "answers.pkl").read_bytes())
    count = len(outputs[0])
    stored = prepared.inputs.read(0, count)
    for name, array in stored.items():
        given = inputs.get(name, np.empty(0))
        if given.shape != array.shape or not np.allclose(given, array, rtol=1e-5, atol=1e-5):
            raise RowFailure(
                "failed",
                f"the export's preprocessing gives another {name} than the run's, so none was "
                "written; preprocessing must not be random",
            )
    backend, target = workload.target_of(cell)
    limit = ERROR_LIMITS[arithmetic(target.variant.precision, cell.device)]

    def error(function: Any, size: int, device: str) -> float:
        pairs = zip(outputs, _outputs(function, stored, size, device), strict=True)
        # An output of the batch as a whole depends on the batch's size, and is left out.
        each = [(a, b) for a, b in pairs if len(a) == len(b) == count]
        errors = [output_error(a, b) for a, b in each]
        return digits(np.max(errors or np.inf), 3)

    def from_module(file: Path) -> float:
        module = torch.load(file, weights_only=False)
        return error(lambda batch: module(*batch.values()), prepared.fixed_batch_size or 8, "cpu")

    from_model = from_module(prepared.module_file)
    from_row = error(backend.load(artifact, target).function, cell.batch_size, cell.device)
    bounds = ("row", from_row, min(limit, MOST_ERROR_FROM_ROW)), ("model", from_model, 2 * limit)
    for name, found, most in bounds:
        if not found <= most:
            raise RowFailure(
                "failed",
                f"the export's outputs are {found:.2g} from the {name}'s, past the limit of "
                f"{most:g}, so none was written; choose another variant with --backends",
            )
    if prepared.params.get("pruning"):
        from_model = from_module(prepared.module_file.with_name(MODULE_FILE))
    return {"examples": count, "error_from_row": from_row, "error_from_baseline": from_model}


def _outputs(function: Any, inputs: dict[str, np.ndarray], size: int, device: str) -> list[Any]:
    """In batches that are filled up as the export fills them."""
    count, batches = len(next(iter(inputs.values()))), []
    for start in range(0, count, size):
        real = min(size, count - start)
        places = start + np.arange(size) % real
        batch = {
            name: torch.as_tensor(each[places], device=device) for name, each in inputs.items()
        }
        batches.append([workload.on_host(each, size, real) for each in function(batch)])
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def describe(
    draft: Path, row: Row, measured_on: Machine, built_on: Machine, checked: dict[str, Any]
) -> None:
    latency = f"{figure(row.latency_ms.median)} ms a batch" if row.latency_ms else "no time"
    hardware = measured_on.cpu if row.device == "cpu" else measured_on.gpu
    pickled = {"module.pt", "preprocess.pkl"} & {each.name for each in draft.iterdir()}
    caution = (
        f"\n\n{' and '.join(sorted(pickled))}: a pickle is code, and needs cloudpickle and the "
        f"Python and libraries that wrote it, here Python {built_on.versions['python']}."
    )
    (draft / "README.md").write_text(
        f"""# {escape(row.model)} as {escape(row.name)}

For {row.device} at batch {row.batch_size}, where photofinish measured {latency}
on {escape(hardware)}.

```python
from predict import Predictor

predictor = Predictor()
outputs = predictor(items)  # image paths, texts or dictionaries of arrays, as the model takes
```

The outputs are a list, in the order of `predict.OUTPUTS`.
Or run `python predict.py ITEM...`. The imports at the top of `predict.py` are all that it needs;
`export.json` has their versions, the measured row and the check.{caution * bool(pickled)}
""",
        "utf-8",
    )
    facts = {
        "format": EXPORT_FORMAT,
        "files": sorted(each.name for each in draft.iterdir()),
        "check": checked,
        "libraries": {
            name: version(name) for name in ("numpy", "pillow", "tokenizers", "cloudpickle")
        },
        "built_on": dataclasses.asdict(built_on),
        "measured_on": dataclasses.asdict(measured_on),
        "row": dataclasses.asdict(row),
    }
    (draft / "export.json").write_text(json.dumps(facts) + "\n")
