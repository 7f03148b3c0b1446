"""Helpers for every backend: facts about artifacts, CUDA graphs and the loaders of exports."""
