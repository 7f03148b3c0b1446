"""Reads the tokens that prompts are cut from and that perplexity is scored on."""

from pathlib import Path
from typing import Any

from photofinish.datasets.data_spec import ARRAY_SUFFIXES, DataSpec
from photofinish.datasets.records import TABLES
from photofinish.datasets.text_files import open_text, suffix_of, wrong_encoding
from photofinish.errors import InputError

SAMPLE = "a built-in sample text"
NOT_TEXT = {*TABLES, *ARRAY_SUFFIXES} - {".txt"}
MAX_CHARACTERS = 2**24
# No text averages more characters per token, so reading this many for each token is enough.
CHARACTERS_PER_TOKEN = 32
MIN_TOKENS = 16
CALIBRATION = (
    "Nobody knows who planted the orchard, but the oldest trees were already tall when the farm "
    "was sold. In spring the owners open the gate to visitors, and in autumn they press cider."
)


def name_of(data: DataSpec | None) -> str:
    """Return the name under which a row reports its text."""
    return data.path.name if data else SAMPLE


def read_tokens(data: DataSpec | None, tokenizer: Any, wanted: int | None) -> list[int]:
    """Tokenize a text file, or the built-in sample if there is no data. No special token is added.

    The result has at least `wanted` tokens if the file has that many, and otherwise all of them.
    """
    if data:
        path, name, encoding = data.path, data.given, data.encoding
    else:
        path, name, encoding = Path(__file__).with_name("sample.txt"), SAMPLE, None
    if not path.is_file() or suffix_of(path) in NOT_TEXT:
        raise InputError(f"{name} is not a plain text file; a language model is scored on one")
    enough = (wanted or MAX_CHARACTERS) * CHARACTERS_PER_TOKEN
    with open_text(path, encoding) as file:
        text = file.read(min(enough, MAX_CHARACTERS + 1))
    if "\0" in text:
        raise InputError(f"{name} {wrong_encoding(encoding)}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"at most {MAX_CHARACTERS:,} characters of {name} can be scored; lower --examples"
        )
    tokens = tokenize(text, tokenizer) if text.strip() else []
    if len(tokens) < MIN_TOKENS:
        raise InputError(f"{name} has {len(tokens)} tokens; give a text of {MIN_TOKENS} or more")
    return tokens


def tokenize(text: str, tokenizer: Any) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
