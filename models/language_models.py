"""Models that generate text. Their settings are here, so that random weights need no download."""

from photofinish import LanguageModel, register_language_model
from photofinish.loading import libraries

SETTINGS: dict[str, tuple[str, str, dict[str, object]]] = {
    "t5": (
        "T5-small, an encoder-decoder of 61M parameters",
        "google-t5/t5-small",
        {"model_type": "t5", "n_positions": 512, "decoder_start_token_id": 0},
    ),
    "gptneo": (
        "GPT-Neo 125M",
        "EleutherAI/gpt-neo-125m",
        {
            "model_type": "gpt_neo",
            "hidden_size": 768,
            "num_layers": 12,
            "num_heads": 12,
            "attention_types": [[["global", "local"], 6]],
        },
    ),
    "gpt2": ("GPT-2, 124M parameters", "openai-community/gpt2", {"model_type": "gpt2"}),
    "llama2-7b": (
        "Llama 2 7B, whose weights are gated",
        "meta-llama/Llama-2-7b-hf",
        {
            "model_type": "llama",
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            # This is about what the 32 random layers add up to. Beside a small embedding, they
            # amplify 4-bit rounding until the output check cannot tell it from a fault.
            "random_embedding_std": 6.0,
        },
    ),
    "llama3-1b": (
        "Llama 3.2 1B, whose weights are gated",
        "meta-llama/Llama-3.2-1B",
        {
            "model_type": "llama",
            "vocab_size": 128256,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500000.0,
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        },
    ),
}


def preload(name: str) -> None:
    libraries.import_transformers()


for name, (about, checkpoint, config) in SETTINGS.items():
    model = LanguageModel(checkpoint=checkpoint, config=config)
    register_language_model(name, f"{about}, {checkpoint}; generates text", model)
