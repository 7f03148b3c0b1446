"""Stores a Transformers processor as JSON, so that only code that runs it imports the library."""

import functools
import json
from typing import Any

# An export that holds `restored` needs these.
IMPORTS = "import functools\n"


def stored(processor: Any) -> str:
    return json.dumps([type(processor).__name__, json.loads(processor.to_json_string())])


@functools.cache
def restored(text: str) -> Any:
    import transformers

    name, settings = json.loads(text)
    return getattr(transformers, name).from_dict(settings)
