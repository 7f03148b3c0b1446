#!/usr/bin/env bash
# Every check that needs a GPU, from a plain checkout. The first argument is where results go.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
out=${1:-results}
python=${PYTHON:-python3}
status=0

"$python" -m pytest -q -m gpu || status=1
"$python" -m benchmarks.instruments --device cuda || status=1
"$python" -m benchmarks.gpu_against_plain --out "$out/gpu-models.json" || status=1
"$python" -m photofinish run digits --device cuda --backends all --batch-sizes 64 \
    --final-pairs 0 --out "$out/gpu-digits.json" --overwrite || status=1
exit "$status"
