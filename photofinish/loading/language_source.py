"""Says where a language model comes from. The parent holds this, so it imports no PyTorch."""

from dataclasses import dataclass

from photofinish.interfaces import LanguageModel


@dataclass(frozen=True, kw_only=True)
class Source:
    """A checkpoint, with the folder that its path starts from and the options for loading it."""

    model: LanguageModel
    folder: str
    random_weights: bool
    trust_remote_code: bool
