"""Builds a row's artifact for an engine, and runs that engine as a generation loop."""

import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from photofinish.interfaces import Engine, EngineTarget, Session
from photofinish.loading.language_models import load_model
from photofinish.measure.jobs import Built
from photofinish.scenarios.artifacts import built_from, code_digest
from photofinish.scenarios.generation.loops import OnToken, Run
from photofinish.scenarios.generation.specs import TOKENIZER_FOLDER, Prepared, RowSpec
from photofinish.scenarios.variants import variant_of
from photofinish.storage import cache


def engine_of(spec: RowSpec) -> tuple[Engine, EngineTarget]:
    backend, variant = variant_of(spec.variant, spec.prepared.candidates)
    assert backend.engine is not None
    return backend.engine, EngineTarget(
        variant=variant,
        device=torch.device(spec.device),
        threads=spec.threads,
        vocabulary_size=spec.prepared.vocabulary_size,
    )


class BuildContext:
    """The `EngineBuild` that an engine is given. It remembers its cache entries and warnings."""

    def __init__(self, prepared: Prepared, engine: Engine, scratch: Path) -> None:
        self.entries: list[cache.Entry] = []
        self.warnings: list[str] = []
        self._prepared, self._scratch = prepared, scratch
        self._code = code_digest(engine.build)
        self.checkpoint: Callable[[], Path] = functools.cache(self._save_checkpoint)

    def cached(self, name: str, make: Callable[[Path], object], **key: object) -> Path:
        self.entries.append(cache.entry(name, (self._prepared.artifact_key, self._code, key), make))
        return self.entries[-1].folder

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def _save_checkpoint(self) -> Path:
        """Saves the very model that the baseline loads, whatever files it came from."""
        source, folder = self._prepared.source, self._scratch / "checkpoint"
        dtype = torch.float32 if source.random_weights else "auto"
        load_model(source, dtype, torch.device("cpu")).save_pretrained(folder)
        if (tokenizer := self._prepared.folder / TOKENIZER_FOLDER).exists():
            shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
        else:
            # Converters insist on a tokenizer, which random weights do not have.
            unknown = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
            PreTrainedTokenizerFast(tokenizer_object=unknown).save_pretrained(folder)
        return folder


def build(spec: RowSpec) -> Built:
    torch.set_num_threads(spec.threads)
    engine, target = engine_of(spec)
    with cache.scratch() as scratch, torch.no_grad():
        artifact = engine.build(context := BuildContext(spec.prepared, engine, scratch), target)
    return built_from(artifact, context.entries, context.warnings)


class EngineLoop:
    """Lets an engine's session be timed and scored as photofinish's own loops are."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def ran(self) -> dict[str, Any]:
        return {"loop": "engine", **self._session.ran}

    @property
    def kv_bytes(self) -> int:
        return int(self._session.ran.get("kv_cache_bytes", 0))

    def request(
        self, ids: Tensor, lengths: Tensor, prefilled: bool = False, forced: bool = False
    ) -> Run:
        prompts = [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
        no_logits = torch.empty(0)

        def run(count: int, on_token: OnToken) -> Tensor:
            def choose(logits: np.ndarray) -> Sequence[int]:
                chosen = on_token(torch.tensor(logits, device=ids.device))
                return (logits.argmax(1) if chosen is None else chosen).tolist()

            steps = []
            for tokens in self._session.stream(prompts, count, choose if forced else None):
                steps.append(list(tokens))
                if not forced:
                    on_token(no_logits)
            return torch.tensor(steps).T

        return run
