"""The workers' part of an export: its files, and the check of what they computed."""

import dataclasses
import inspect
import itertools
import json
import pickle
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from photofinish.datasets.images import as_rgb
from photofinish.datasets.labels import class_names
from photofinish.datasets.store import readable
from photofinish.errors import InputError, RowFailure
from photofinish.inference import workload
from photofinish.inference.plan import arithmetic
from photofinish.inference.portable import own_code_included
from photofinish.inference.quality import ERROR_LIMITS, output_error
from photofinish.inference.request import Cell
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
    (folder / "preprocess.txt").write_text(source + READERS[model.task], "utf-8")
    if model.classes and model.classifies is not False:
        names = json.dumps(class_names(model.classes), indent=0, ensure_ascii=False)
        (kept / "labels.json").write_text(names + "\n", "utf-8")
    some = list(itertools.islice(readable(items, {}), CHECKED_EXAMPLES))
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
    module = torch.load(prepared.module_file, weights_only=False)
    others = {
        "baseline": _outputs(
            lambda batch: module(*batch.values()), stored, prepared.fixed_batch_size or 8, "cpu"
        ),
        "row": _outputs(
            backend.load(artifact, target).function, stored, cell.batch_size, cell.device
        ),
    }
    limit = ERROR_LIMITS[arithmetic(target.variant.precision, cell.device)]
    checked: dict[str, Any] = {"examples": count}
    for name, most in (("row", min(limit, MOST_ERROR_FROM_ROW)), ("baseline", 2 * limit)):
        # Outputs that are not one row per example depend on the batch, and are left out.
        pairs = [(a, b) for a, b in zip(outputs, others[name], strict=True) if a.shape == b.shape]
        error = np.max(
            [output_error(*pair)[0] for pair in pairs if len(pair[0]) == count] or np.inf
        )
        if not error <= most:
            raise RowFailure(
                "failed",
                f"the export's outputs are {error:.2g} from the {name}'s, past the limit of "
                f"{most:g}, so none was written; choose another variant with --backends",
            )
        checked[f"error_from_{name}"] = digits(error, 3)
    return checked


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

Or run `python predict.py ITEM...`. The imports at the top of `predict.py` are all that it needs;
`export.json` has their versions, the measured row and the check.{caution * bool(pickled)}
""",
        "utf-8",
    )
    facts = {
        "format": EXPORT_FORMAT,
        "files": sorted(each.name for each in draft.iterdir()),
        "check": checked,
        "built_on": dataclasses.asdict(built_on),
        "measured_on": dataclasses.asdict(measured_on),
        "row": dataclasses.asdict(row),
    }
    (draft / "export.json").write_text(json.dumps(facts) + "\n")
