#!/usr/bin/env bash
# Runs every check that needs a GPU. The checkout does not need to be installed.
# Usage: gpu_checks.sh FOLDER [STEP...], where FOLDER receives the result files.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
out=${1:?give a folder for the result files}
python=${PYTHON:-python3}
shift
(($#)) || set -- tests instruments plain cnns attention provider package trained transformers digits \
    artifacts deployed regressions llama smollm rounding capacity diffusion estimates times diagnoses loop training copyout calibration

step() {
    case $1 in
    tests) "$python" -m pytest -q -m gpu ;;
    instruments) "$python" -m benchmarks.instruments --device cuda ;;
    plain) "$python" -m benchmarks.gpu_against_plain resnet18 mobilenet ;;
    cnns) "$python" -m benchmarks.gpu_convolutions resnet18 resnet50 mobilenet --out "$out/gpu-cnns.json" ;;
    attention) "$python" -m benchmarks.gpu_convolutions bert vit ;;
    provider) "$python" -m benchmarks.gpu_onnx_options ;;
    package) "$python" -m benchmarks.packaged --device cuda ;;
    trained)
        local options=(--device cuda --batch-sizes 1,64 --examples all --final-pairs 0 --overwrite)
        "$python" -m photofinish run resnet18 --data data/photos "${options[@]}" \
            --backends cudagraph-fp16,compile-fp16,onnx-fp16 --out "$out/gpu-resnet18.json" &&
            "$python" -m photofinish run distilbert/distilbert-base-uncased-finetuned-sst-2-english \
                --data data/reviews.tsv "${options[@]}" --out "$out/gpu-distilbert.json" \
                --backends cudagraph-fp16,compile-fp16,onnx-fp16
        ;;
    transformers) "$python" -m benchmarks.gpu_8_bit --out "$out/gpu-transformers.json" ;;
    artifacts) "$python" -m benchmarks.same_artifact --device cuda ;;
    deployed) "$python" -m benchmarks.deployed ;;
    regressions) "$python" -m benchmarks.regressions --device cuda --runs 3 --rematches 0 ;;
    llama) "$python" -m benchmarks.gpu_decoding "$out" ;;
    smollm) "$python" -m benchmarks.gpu_trained_decoding data/prose.txt "$out/generation-gpu-smollm.json" ;;
    rounding) "$python" -m benchmarks.four_bits data/prose.txt --device cuda ;;
    capacity)
        "$python" -m benchmarks.capacity data/reviews.tsv "$out/capacity-gpu.json" --device cuda \
            --backends cudagraph-fp16
        ;;
    diffusion) "$python" -m benchmarks.gpu_diffusion --out "$out" ;;
    estimates) "$python" -m benchmarks.estimates measure --out "$out" ;;
    times) "$python" -m benchmarks.step_times results/step-times-h100.json ;;
    diagnoses) "$python" -m benchmarks.diagnoses --device cuda ;;
    loop) "$python" -m benchmarks.bare_loop --device cuda ;;
    training) "$python" -m benchmarks.gpu_training --out "$out/training-gpu-resnet50.json" ;;
    copyout) "$python" -m benchmarks.gpu_copyout "$out/copyout-gpu.json" ;;
    calibration) "$python" -m benchmarks.calibration --device cuda --times 20 ;;
    digits)
        "$python" -m photofinish run digits-vit --device cuda --batch-sizes 64 --final-pairs 0 \
            --backends 'eager-*,torchscript-*,cudagraph-*,compile-*' \
            --out "$out/gpu-digits.json" --overwrite
        ;;
    *) echo "there is no step $1" >&2 && false ;;
    esac
}

status=0
for name in "$@"; do
    step "$name" || status=1
done
exit "$status"
