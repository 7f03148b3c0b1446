"""Writes the files of a language model's export. This runs in workers."""

import inspect
import json
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from photofinish.errors import InputError
from photofinish.loading.prompts import encode
from photofinish.results.schema import Machine, Row
from photofinish.scenarios.export_facts import write_facts, write_loader, write_readme
from photofinish.scenarios.generation import exported_loop, workload
from photofinish.scenarios.generation.copied_code import name_in_copy, save_with_code
from photofinish.scenarios.generation.engines import engine_of
from photofinish.scenarios.generation.export_check import REQUEST_FILE
from photofinish.scenarios.generation.prompted import Requests
from photofinish.scenarios.generation.specs import TOKENIZER_FOLDER, RowSpec
from photofinish.scenarios.generation.variants import decoding_of
from photofinish.scenarios.scenario import Draft
from photofinish.scenarios.variants import variant_of

TEMPLATE = Path(__file__).with_name("predict.py.in")
MODEL_FILE = "model.pt"
USAGE = """
```python
from predict import Predictor

predictor = Predictor()  # or Predictor(threads=4)
text = predictor.generate("Once upon a time", max_new_tokens=32)
for piece in predictor.stream([{"role": "user", "content": "Hello!"}]):  # needs a chat template
    print(piece, end="")
```

`predictor.generate_batch(prompts)` takes several prompts, and `predictor.tokens(ids, count)` works
on token ids. Or run `python predict.py PROMPT`. It needs Transformers for its tokenizer, and the
imports in `predict.py`; `export.json` has their versions, the measured row and the check.
"""
PICKLE_CAUTION = """
model.pt: a pickle is code, and needs the PyTorch and Transformers that wrote it. A compiled variant
compiles on its first request, and again on one that is longer than any before.
"""


def pack(spec: RowSpec, artifact: Path, draft: Path, warnings: Sequence[str]) -> Draft:
    """Writes the export's files into the folder `draft`, and the request that will check them."""
    prepared = spec.prepared
    draft.mkdir()
    if (tokenizer := prepared.folder / TOKENIZER_FOLDER).exists():
        shutil.copytree(tokenizer, draft / TOKENIZER_FOLDER)
    torch.set_num_threads(spec.threads)
    requests = Requests(spec) if prepared.prompts else None
    if variant_of(spec.variant, prepared.candidates)[0].engine:
        loader = _engine_loader(spec, artifact, draft)
    else:
        buckets = requests.buckets if requests else [spec.lengths.prompt_tokens]
        loader = _loop_loader(spec, buckets, draft)
    values = {
        "THREADS": spec.threads,
        "BATCH_SIZE": spec.batch_size,
        "NEW_TOKENS": spec.lengths.new_tokens,
        "CONTEXT": prepared.context,
        "ENCODER_DECODER": prepared.params["encoder_decoder"],
        "END_TOKENS": prepared.end_tokens,
        "TRUST": prepared.source.trust_remote_code,
    }
    parts = f"{loader}\n\nfrom typing import Any\n\n{inspect.getsource(encode)}"
    write_loader(draft, TEMPLATE, parts, warnings, {k: repr(v) for k, v in values.items()})
    if requests:
        prompts = requests.batch(0)
    else:
        prompts = workload.excerpt_prompts(workload.text_of(spec), spec, 0).tolist()
    request = {"prompts": prompts, "first": prepared.first_prompt}
    (prepared.folder / REQUEST_FILE).write_text(json.dumps(request))
    return Draft(import_path=[], warnings=list(warnings))


def _engine_loader(spec: RowSpec, artifact: Path, draft: Path) -> str:
    engine, target = engine_of(spec)
    if engine.export is None:
        raise InputError(f"{spec.variant} cannot be exported; choose another with --backends")
    return engine.export(artifact, target, draft)


@torch.no_grad()
def _loop_loader(spec: RowSpec, buckets: list[int], draft: Path) -> str:
    """Stores the converted model, with the code of its loop and of its layers."""
    if spec.device != "cpu":
        torch.cuda.set_device(torch.device(spec.device).index or 0)
    device = workload.device_of(spec)
    decoding = decoding_of(spec.variant, device)
    converted = workload.convert(spec, replace(decoding, compile=None))
    converted.free_cache()
    session = exported_loop.LoopSession(
        model=converted.model,
        stepper=converted.stepper,
        compile=decoding.compile,
        replay=decoding.replay,
        batch_size=spec.batch_size,
        lengths=spec.lengths,
        buckets=buckets,
    )
    save_with_code(session, draft / MODEL_FILE)
    return f"""
def load(threads):
    sys.path.append(str(HERE))
    from {name_in_copy(exported_loop.__name__)} import open_session

    return open_session(HERE / "{MODEL_FILE}", threads, "{device.type}")
"""


def describe(
    draft: Path, row: Row, measured_on: Machine, built_on: Machine, checked: dict[str, Any]
) -> None:
    caution = PICKLE_CAUTION if (draft / MODEL_FILE).exists() else ""
    write_readme(draft, row, measured_on, checked, USAGE + caution)
    write_facts(draft, row, measured_on, built_on, checked, ("numpy", "tokenizers", "jinja2"))
