"""The parts of the llama.cpp engine: its converter, and its session."""
