"""Compiles the repeated blocks of a language model. Exports hold this file."""

import torch
from torch._inductor import config

MAX_KINDS_OF_BLOCK = 64


def compile_block(block: torch.nn.Module) -> None:
    config.compile_threads = 1
    torch._dynamo.config.recompile_limit = MAX_KINDS_OF_BLOCK
    block.compile(dynamic=False)
