#!/usr/bin/env bash
# Sets up, measures and prints the tables. Further arguments go to `photofinish run`.
set -euo pipefail

# Each of these can be set from the environment.
MODEL_NAME=${MODEL_NAME:-digits resnet18} # one or several; see `photofinish list`
PRETRAINED_MODEL_NAME=${PRETRAINED_MODEL_NAME:-textattack/bert-base-uncased-imdb} # for `bert`
N_RUNS=${N_RUNS:-}                        # the least number of rounds, if you want to fix it
BATCH_SIZES=${BATCH_SIZES:-1,16,32,64}
DATA=${DATA:-} # an image folder, a text table, imagenette or imdb; `digits` has its own

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
bash "$root/scripts/setup.sh"
bash "$root/scripts/setup.sh" openvino || echo "photofinish: going on without OpenVINO" >&2
bash "$root/scripts/setup.sh" genai || echo "photofinish: going on without ONNX Runtime GenAI" >&2

export PRETRAINED_MODEL_NAME PHOTOFINISH_HOME=${PHOTOFINISH_HOME:-$root}
read -ra models <<<"${MODEL_NAME//,/ }"
exec "$root/.venv/bin/python" -P -m photofinish run "${models[@]}" \
    ${N_RUNS:+--rounds "$N_RUNS"} --batch-sizes "$BATCH_SIZES" ${DATA:+--data "$DATA"} "$@"
