#!/usr/bin/env bash
# Sets up and runs the tests. Further arguments go to pytest.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")"
bash scripts/setup.sh
exec .venv/bin/python -m pytest "$@"
