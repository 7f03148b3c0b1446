"""Generates with a GGUF file through llama.cpp's C interface.

Exports hold this file's source, so it imports only NumPy and llama.cpp.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

# llama.cpp rounds a sequence's cache up to a multiple of this, and reads this many tokens at once.
CACHE_MULTIPLE, BATCH_TOKENS = 256, 2048


def open_model(file: Path) -> Any:
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    settings = llama_cpp.llama_model_default_params()
    settings.n_gpu_layers = 0
    if not (model := llama_cpp.llama_model_load_from_file(bytes(file), settings)):
        raise ValueError(f"llama.cpp cannot load {file.name}")
    return model


def description_of(model: Any) -> str:
    """Returns llama.cpp's words for a model, which end with the type of its weights."""
    llama_cpp.llama_model_desc(model, text := ctypes.create_string_buffer(256), len(text))
    return text.value.decode()


class LlamaSession:
    def __init__(self, file: Path, threads: int) -> None:
        self._model, self._threads = open_model(file), threads
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(self._model)
        )
        self._batch = llama_cpp.llama_batch_init(BATCH_TOKENS, 0, 1)
        self._context: Any = None
        self._size, self._capacity = 0, 0
        self.ran: dict[str, Any] = {"gguf": description_of(self._model), "threads": threads}

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        choose: Callable[[np.ndarray], Sequence[int]] | None = None,
    ) -> Iterator[Sequence[int]]:
        self._reserve(len(prompts), max(map(len, prompts)) + count)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        logits = self._read(prompts, [0] * len(prompts))
        for made in range(count):
            tokens = choose(logits) if choose else logits.argmax(1).tolist()
            yield tokens
            if made + 1 < count:
                starts = [len(prompt) + made for prompt in prompts]
                logits = self._read([[token] for token in tokens], starts)

    def _reserve(self, size: int, capacity: int) -> None:
        if size <= self._size and capacity <= self._capacity:
            return
        if self._context:
            llama_cpp.llama_free(self._context)
        size, capacity = max(size, self._size), max(capacity, self._capacity)
        self._size, self._capacity = 0, capacity + -capacity % CACHE_MULTIPLE
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = size * self._capacity, size
        settings.n_batch, settings.op_offload = BATCH_TOKENS, False
        settings.n_threads = settings.n_threads_batch = self._threads
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        if not self._context:
            raise ValueError(f"llama.cpp cannot hold {size} sequences of {capacity} tokens")
        self._size = size

    def _read(self, sequences: Sequence[Sequence[int]], starts: Sequence[int]) -> np.ndarray:
        """Reads each sequence's tokens from its start on, and returns the logits of its last."""
        logits = np.empty((len(sequences), self.vocabulary_size), np.float32)
        entries = [
            (token, start + offset, row, offset == len(tokens) - 1)
            for row, (tokens, start) in enumerate(zip(sequences, starts, strict=True))
            for offset, token in enumerate(tokens)
        ]
        batch, limit = self._batch, llama_cpp.llama_n_batch(self._context)
        for part in (entries[first : first + limit] for first in range(0, len(entries), limit)):
            batch.n_tokens = len(part)
            for at, (token, position, row, is_last) in enumerate(part):
                batch.token[at], batch.pos[at], batch.logits[at] = token, position, is_last
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
            if status := llama_cpp.llama_decode(self._context, batch):
                raise RuntimeError(f"llama.cpp failed to decode, with the status {status}")
            for at, (_, _, row, is_last) in enumerate(part):
                if is_last:
                    found = llama_cpp.llama_get_logits_ith(self._context, at)
                    logits[row] = np.ctypeslib.as_array(found, (self.vocabulary_size,))
        return logits
