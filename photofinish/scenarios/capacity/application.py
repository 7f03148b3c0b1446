"""Adds a Ray Serve application with a row's settings to an export."""

import json
import math
import string
from pathlib import Path

from photofinish.report.text import escape, figure, listed
from photofinish.results.schema import Row
from photofinish.scenarios.export_facts import FACTS_FILE

TEMPLATE = Path(__file__).with_name("app.py.in")
APPLICATION_FILE = "app.py"
BODIES = {"json": """-d '"a text"'""", "file": "--data-binary @FILE", "arrays": "-d @request.json"}


def add_application(row: Row, draft: Path) -> None:
    params, kind = row.params, row.ran["request_kind"]
    # A request behind more than these would miss the limit, so the application refuses it.
    max_queued = math.ceil((row.requests_per_s or 0) * params["max_p99_ms"] / 1e3)
    settings = {
        "instances": int(params["instances"]),
        "threads": int(params["threads"]),
        "on_gpu": row.device != "cpu",
        "max_batch_size": row.batch_size,
        "max_wait_ms": float(params["max_wait_ms"]),
        "max_queued": max(max_queued, 2 * row.batch_size * int(params["instances"])),
        "request_kind": kind,
        "arrays": row.ran.get("request_arrays"),
    }
    template = string.Template(TEMPLATE.read_text("utf-8"))
    source = template.substitute({name: repr(value) for name, value in settings.items()})
    (draft / APPLICATION_FILE).write_text(source, "utf-8")
    with (draft / "README.md").open("a", encoding="utf-8") as readme:
        readme.write(f"""
## Serving

One machine held {figure(row.requests_per_s or 0)} requests a second within a p99 of
{params["max_p99_ms"]:g} ms, with {escape(row.group_label)}. That leaves out HTTP and Ray, which add
latency and take cores of their own. `app.py` holds these settings.

```bash
pip install 'ray[serve]'
serve run app:app
curl localhost:8000 {BODIES[kind]}
```
{_arrays_in_words(row)}
On a cluster, put this folder at the same path on every node, and run
`serve run --address auto app:build machines=N` there. A full queue answers with status 503.
""")
    facts = json.loads((draft / FACTS_FILE).read_bytes())
    facts["files"] = sorted([*facts["files"], APPLICATION_FILE])
    facts["serving"] = settings | {"requests_per_s": row.requests_per_s, "row": row.id}
    (draft / FACTS_FILE).write_text(json.dumps(facts) + "\n")


def _arrays_in_words(row: Row) -> str:
    if row.ran["request_kind"] != "arrays":
        return ""
    arrays = row.ran.get("request_arrays", {})
    named = [f"{name} ({kind}, of shape {shape})" for name, (kind, shape) in arrays.items()]
    form = f"an object with lists for {escape(listed(named))}" if named else "a list of numbers"
    return f"\n`request.json` holds {form}.\n"
