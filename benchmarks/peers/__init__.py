"""photofinish beside optimum-benchmark and ONNX Runtime's benchmark script, on a CPU."""
