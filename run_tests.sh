#!/usr/bin/env bash
# Sets up and runs the tests. Further arguments go to pytest, so `-m quick` runs the quick set.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")"
bash scripts/setup.sh diffusers genai openvino serve tensorrt-rtx
# Many tests start Python, and would otherwise compile the same libraries again and again.
unset PYTHONDONTWRITEBYTECODE
exec .venv/bin/python -m pytest --numprocesses 2 --dist worksteal "$@"
