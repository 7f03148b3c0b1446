"""Measure an ONNX file from another exporter. Usage: python onnx_file.py [TEXTS.csv]"""

import sys

from huggingface_hub import hf_hub_download

import photofinish

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

results = photofinish.benchmark(
    hf_hub_download(REPOSITORY, "onnx/model.onnx"),
    sys.argv[1] if len(sys.argv) > 1 else None,
    tokenizer=REPOSITORY,
    batch_sizes=[1],
    input_shape=64,
    examples=64,
    final_pairs=0,
)
print(results.to_markdown())
print(results.pick())
