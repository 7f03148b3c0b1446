"""A comparison with optimum-benchmark and ONNX Runtime's benchmark script, on a CPU."""
