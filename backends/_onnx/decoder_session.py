"""Generates with a decoder graph of ONNX Runtime GenAI's builder, in a plain session.

Exports hold this file's source, so it imports only NumPy and ONNX Runtime.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort


class DecoderSession:
    """Binds each past key or value and its present to one buffer, so that no step copies them."""

    def __init__(
        self, session: ort.InferenceSession, head_size: int, device: str, index: int = 0
    ) -> None:
        self._session, self._head_size, self._device = session, head_size, (device, index)
        inputs = {each.name: each for each in session.get_inputs()}
        self._pasts = [each for name, each in inputs.items() if name.startswith("past_key_values")]
        self._takes_positions = "position_ids" in inputs
        self._type = _type_of(self._pasts[0])
        (logits,) = (each for each in session.get_outputs() if each.name == "logits")
        self._logits = np.empty((0, *logits.shape[1:]), _type_of(logits))
        self._size, self._capacity = 0, 0
        self._caches: list[ort.OrtValue] = []
        self.ran: dict[str, Any] = {"provider": session.get_providers()[0]}

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        choose: Callable[[np.ndarray], Sequence[int]] | None = None,
    ) -> Iterator[Sequence[int]]:
        lengths = np.array([len(prompt) for prompt in prompts])
        self._reserve(len(prompts), int(lengths.max()) + count)
        whole = self._binding(0, len(prompts))
        if lengths.min() == lengths.max():
            self._run(whole, np.array(prompts), lengths)
        else:
            # The graph gives only the last position's logits, so no prompt may be padded.
            for row, prompt in enumerate(prompts):
                self._run(self._binding(row, 1), np.array([prompt]), lengths[row, None])
        for made in range(1, count + 1):
            logits = self._logits[: len(prompts), 0].astype(np.float32, copy=False)
            tokens = choose(logits.copy()) if choose else logits.argmax(1).tolist()
            yield tokens
            if made < count:
                self._run(whole, np.array(tokens)[:, None], lengths + made)

    def _reserve(self, size: int, capacity: int) -> None:
        if size <= self._size and capacity <= self._capacity:
            return
        size, self._capacity = max(size, self._size), max(capacity, self._capacity)
        self._size, self._caches = size, []
        self._logits = np.empty((size, *self._logits.shape[1:]), self._logits.dtype)
        for past in self._pasts:
            zeros = np.zeros(self._shape(past, size), self._type)
            self._caches.append(ort.OrtValue.ortvalue_from_numpy(zeros, *self._device))
        self.ran["kv_cache_bytes"] = sum(each.tensor_size_in_bytes() for each in self._caches)

    def _shape(self, past: ort.NodeArg, size: int) -> list[int]:
        return [size, past.shape[1], self._capacity, self._head_size]

    def _binding(self, first: int, size: int) -> ort.IOBinding:
        """Binds the cache and the logits of `size` sequences from the `first` on."""
        binding = self._session.io_binding()
        logits = self._logits[first : first + size]
        binding.bind_output("logits", "cpu", 0, logits.dtype.type, logits.shape, logits.ctypes.data)
        for past, cache in zip(self._pasts, self._caches, strict=True):
            start = cache.data_ptr() + first * cache.tensor_size_in_bytes() // self._size
            place = (*self._device, self._type.type, self._shape(past, size), start)
            binding.bind_input(past.name, *place)
            binding.bind_output(past.name.replace("past_key_values", "present"), *place)
        return binding

    def _run(self, binding: ort.IOBinding, ids: np.ndarray, lengths: np.ndarray) -> None:
        """Reads tokens, after which the sequences have these lengths."""
        inputs = {"input_ids": ids, "attention_mask": np.arange(lengths.max()) < lengths[:, None]}
        if self._takes_positions:
            inputs["position_ids"] = lengths[:, None] + np.arange(-ids.shape[1], 0)
        inputs = {name: array.astype(np.int64) for name, array in inputs.items()}
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(binding)


def _type_of(tensor: ort.NodeArg) -> np.dtype:
    return np.dtype("float16" if "float16" in tensor.type else "float32")
