"""Compiles the bytecode of all that runs import, since they may not be allowed to store it.

Set-up runs this script with PYTHONDONTWRITEBYTECODE unset.
"""

import compileall
import importlib.util
import re
import warnings
from pathlib import Path

import photofinish
from photofinish.runs import calls
from photofinish.runs.server import start_server

# Workers import parts of these packages only when a model, an exporter or the compiler needs them.
IMPORTED_ON_USE = ("torch", "transformers", "timm", "onnxscript", "setuptools", "triton")
# No run imports tests. A run imports one of Transformers' hundreds of models, which costs little.
UNUSED = re.compile(r"/(tests?|testing|examples)/|/transformers/models/")


def main() -> None:
    warnings.simplefilter("ignore", SyntaxWarning)
    specs = filter(None, map(importlib.util.find_spec, IMPORTED_ON_USE))
    for folder in (*(Path(str(each.origin)).parent for each in specs), photofinish.__path__[0]):
        # A file that is written for a newer Python does not compile, and is never imported.
        compileall.compile_dir(folder, rx=UNUSED, quiet=2, workers=0)
    with start_server() as server:
        server.load(calls.preload_everything())


if __name__ == "__main__":
    main()
