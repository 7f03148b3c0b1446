"""A step of each scenario, run on a fake twin of its model."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from transformers.utils import import_utils

from photofinish.estimation import attention, fake_gpu
from photofinish.estimation.memory_tracker import Tracer
from photofinish.estimation.trace import Case, Trace
from photofinish.interfaces import Inputs
from photofinish.loading.blocks import repeated_blocks
from photofinish.scenarios.generation.loops import cached_tensors
from photofinish.scenarios.generation.specs import Lengths
from photofinish.scenarios.training.batches import DISTINCT_EXAMPLES
from photofinish.scenarios.training.step import Trainer, autocast, placed
from photofinish.scenarios.training.training_setup import TrainingSetup


def training(module: nn.Module, setup: TrainingSetup, case: Case) -> Trace:
    example = setup.data.first(min(case.batch_size, DISTINCT_EXAMPLES))
    with _Twin(module, case) as twin:
        tracer = twin.tracer
        if isinstance(setup.loss, nn.Module):
            setup = dataclasses.replace(setup, loss=twin.of(setup.loss))
        trainer = Trainer(twin.module, setup, case.recipe, tracer.device)

        @contextlib.contextmanager
        def phase(name: str) -> Iterator[None]:
            with tracer.phase(name):
                yield
            for owner, weight in twin.weights() if name == "backward" else ():
                if weight.grad is not None:
                    tracer.label(weight.grad, "gradients", owner)

        trainer.step(map(twin.batch, [example]), phase)
        for owner, weight in twin.weights():
            for state in trainer.optimizer.state.get(weight, {}).values():
                if isinstance(state, Tensor):
                    tracer.label(state, "optimizer", owner)
        # Only the first step fills the optimizer's state with zeros.
        tracer.operators[:] = [
            each
            for each in tracer.operators
            if each.phase != "optimizer" or "zeros" not in each.name
        ]
        return twin.trace()


def inference(module: nn.Module, example: Inputs, case: Case) -> Trace:
    with _Twin(module, case) as twin, twin.inferring():
        with twin.tracer.phase("transfer"):
            inputs = twin.batch(example)
        with twin.tracer.phase("forward"):
            outputs = twin.module(
                **{name: placed(each, case.recipe) for name, each in inputs.items()}
            )
        del outputs
        return twin.trace()


def generation(model: Any, lengths: Lengths, case: Case) -> Trace:
    """Prefill, and the last of the decode steps, with Transformers' growing cache."""
    rows, steps = case.batch_size * lengths.beams, lengths.new_tokens - 1
    with _Twin(model, case) as twin, twin.inferring():
        tracer, encodes = twin.tracer, model.config.is_encoder_decoder
        last_only = "logits_to_keep" in inspect.signature(model.forward).parameters

        def tokens(count: int) -> Tensor:
            return torch.ones(rows, count, dtype=torch.int64, device=tracer.device)

        def call(**inputs: Any) -> Any:
            inputs |= {"decoder_input_ids": tokens(1)} if encodes else {}
            output = twin.module(
                use_cache=True, **inputs | ({"logits_to_keep": 1} if last_only else {})
            )
            output.logits = output.logits[:, -1].to(torch.float32, copy=True)
            for each in cached_tensors(output.get("past_key_values")):
                tracer.label(each, "kv_cache")
            return output

        with tracer.phase("prefill"):
            prompt = lengths.prompt_tokens
            first = call(input_ids=tokens(prompt), attention_mask=tokens(prompt))
        if steps and (cache := first.get("past_key_values")) is not None:
            _grow(getattr(cache, "self_attention_cache", cache), steps - 1, tracer)
            read = {"encoder_outputs": (first.get("encoder_last_hidden_state"),)}
            with tracer.phase("decode"):
                given = read if encodes else {"input_ids": tokens(1)}
                mask = tokens(prompt if encodes else prompt + steps)
                call(past_key_values=cache, attention_mask=mask, **given)
            del read, given
        first = cache = None
        return twin.trace({"decode": steps, "prefill": int(lengths.phase != "decode")})


def _grow(cache: Any, count: int, tracer: Tracer) -> None:
    for layer in cache.layers if count else ():
        if isinstance(getattr(layer, "keys", None), Tensor):
            layer.update(
                *(t[:, :, :1].expand(-1, -1, count, -1) for t in (layer.keys, layer.values))
            )
            tracer.label(layer.keys, "kv_cache")
            tracer.label(layer.values, "kv_cache")


class _Twin(contextlib.ExitStack):
    """A copy of a module with fake tensors in the case's types, and the modes that trace it."""

    def __init__(self, module: nn.Module, case: Case) -> None:
        super().__init__()
        self._case, self._kernels = case, set[str]()
        self._original = module
        self._fakes: dict[int, Tensor] = {}

    def __enter__(self) -> "_Twin":
        hardware = self._case.hardware
        # Transformers would not look at a fake tensor's values, though those it wants are known.
        vars(import_utils)["is_fake_tensor"] = lambda _: False
        # The fused encoder hides its temporaries, and cuDNN's recurrent layers need a driver.
        torch.backends.mha.set_fastpath_enabled(False)
        recurrent = any(isinstance(each, nn.RNNBase) for each in self._original.modules())
        vars(torch._C)["_set_cudnn_enabled"](not recurrent)
        if hardware.kind == "cuda":
            fake_gpu.pretend()
            self._kernels = self.enter_context(attention.as_on(hardware.capability))
        self.module = _sharing_copy(self._original)
        units = repeated_blocks(self.module)
        names = {
            part: (name, next((u for u in units if f"{name}.".startswith(f"{u}.")), ""))
            for name, part in self.module.named_modules()
        }
        self.tracer = Tracer(hardware, names, self._case.timed)
        if recurrent and hardware.kind == "cuda":
            self.tracer.guessed = "recurrent layers are traced step by step, not as cuDNN runs them"
        self.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        self._make_fake(self.module)
        for part in self.module.modules():
            for tensor in part.buffers(recurse=False):
                self.tracer.label(tensor, "buffers", part)
            for tensor in part.parameters(recurse=False):
                self.tracer.label(tensor, "parameters", part)
        self.enter_context(self.tracer)
        return self

    def of(self, other: nn.Module) -> nn.Module:
        self._make_fake(twin := _sharing_copy(other))
        return twin

    def weights(self) -> Iterator[tuple[nn.Module, nn.Parameter]]:
        return (
            (p, weight) for p in self.module.modules() for weight in p.parameters(recurse=False)
        )

    def batch(self, example: Any) -> Any:
        return tree_map_only(Tensor, lambda t: self.tracer.faked(t, self._case.batch_size), example)

    @contextlib.contextmanager
    def inferring(self) -> Iterator[None]:
        torch.backends.cuda.matmul.allow_tf32 = self._case.recipe.precision == "tf32"
        with torch.no_grad(), autocast(self._case.recipe, self.tracer.device):
            yield

    def trace(self, repeats: dict[str, int] | None = None) -> Trace:
        return Trace(
            blocks=[dataclasses.replace(each) for each in self.tracer.blocks],
            operators=self.tracer.operators,
            spans=self.tracer.spans,
            parameters=sum(each.numel() for each in self.module.parameters()),
            attention=sorted(self._kernels),
            guessed=self.tracer.guessed,
            repeats=repeats or {},
        )

    def _make_fake(self, module: nn.Module) -> None:
        """Weights that were tied stay so."""
        for part in module.modules():
            holders: tuple[Any, ...] = (part._parameters, part._buffers, vars(part))
            for holder in holders:
                for name, real in list(holder.items()):
                    if isinstance(real, Tensor):
                        holder[name] = self._fake(real, holder is part._parameters)

    def _fake(self, real: Tensor, is_weight: bool) -> Tensor:
        if id(real) not in self._fakes:
            if real.is_floating_point() or real.is_meta:
                like = torch.empty(real.shape, dtype=real.dtype, device=self.tracer.device)
                fake = placed(like, self._case.recipe)
            else:
                fake = self.tracer.faked(real)
            self._fakes[id(real)] = nn.Parameter(fake, real.requires_grad) if is_weight else fake
            self.callback(id, real)
        return self._fakes[id(real)]


def _sharing_copy(module: nn.Module) -> nn.Module:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(each): each for each in tensors})
