"""Measure an embedding model from the Hub. Usage: python sentence_embeddings.py [TEXTS.csv]"""

import sys

import photofinish

results = photofinish.benchmark(
    "sentence-transformers/all-MiniLM-L6-v2",
    sys.argv[1] if len(sys.argv) > 1 else None,
    backends=["onnx-fp32", "onnx-int8"],
    batch_sizes=[1],
    input_shape=64,
    examples=64,
    final_pairs=0,
)
print(results.to_markdown())
print(results.pick())
