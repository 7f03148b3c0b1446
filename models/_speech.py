"""Builds the speech models of Transformers: those with a CTC head, and Whisper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoFeatureExtractor, AutoTokenizer
from transformers.utils import logging

from photofinish import Examples, InputError, Model, ModelRequest
from photofinish.interfaces import Head, Inputs

WHISPER = "WhisperForConditionalGeneration"
ARCHITECTURES = ("ForCTC", WHISPER)
NOISE_CLIPS, NOISE_SECONDS = 8, 2


class Transcribing(nn.Module):
    """Whisper's whole greedy transcription, whose token ids are padded to one length."""

    output_names = ("tokens",)

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_features: torch.Tensor) -> torch.Tensor:
        settings, most = self.model.generation_config, self.model.config.max_target_positions // 2
        # Given features, `generate` would encode them a second time to detect the language.
        ids = self.model.generate(
            encoder_outputs=self.model.get_encoder()(input_features),
            task="transcribe" if getattr(settings, "is_multilingual", False) else None,
            do_sample=False,
            num_beams=1,
            max_length=most,
            use_cache=True,
        )
        return nn.functional.pad(ids, (0, most - ids.shape[1]), value=settings.pad_token_id)


@dataclass(frozen=True)
class Features:
    """Preprocessing of clips, which are arrays of one length, by the checkpoint's own extractor."""

    extractor: Any

    def __call__(self, items: Sequence[np.ndarray]) -> Inputs:
        rate = self.extractor.sampling_rate
        return dict(self.extractor(list(items), sampling_rate=rate, return_tensors="pt"))


def speech_model(module: Any, location: str, request: ModelRequest) -> Model:
    trust = {"trust_remote_code": request.trust_remote_code}
    extractor = AutoFeatureExtractor.from_pretrained(location, **trust)
    tokenizer = AutoTokenizer.from_pretrained(request.tokenizer or location, **trust)
    architecture = type(module).__name__
    decodes = architecture == WHISPER
    if not decodes and module.main_input_name != "input_values":
        raise InputError(
            f"{request.name} takes spectrograms of any length, which photofinish does not make; "
            "give it as file.py:function, with the inputs in an .npz file"
        )
    if request.input_shape and (decodes or len(request.input_shape) > 1):
        takes = "30 seconds, so leave out --input-shape" if decodes else "--input-shape SAMPLES"
        raise InputError(f"{request.name} takes {takes}")
    # Whisper's `generate` warns about its own settings in every call.
    logging.set_verbosity_error()
    shape = (NOISE_CLIPS, NOISE_SECONDS * extractor.sampling_rate)
    noise = np.random.default_rng(0).standard_normal(shape, np.float32) / 10
    return Model(
        module=Transcribing(module) if decodes else module,
        task="tensor",
        preprocess=Features(extractor),
        examples=Examples(name="random tensors", items=list(noise)),
        classifies=False,
        decodes=decodes,
        head=Head(
            architecture=architecture,
            labels=tokenizer.convert_ids_to_tokens(
                range(0 if decodes else module.config.vocab_size)
            ),
            tokenizer=tokenizer,
            processor=extractor,
            samples_per_frame=getattr(module.config, "inputs_to_logits_ratio", 1),
        ),
    )
