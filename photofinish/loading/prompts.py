"""Reads a file of the user's prompts, one JSON value a line, and tokenizes them."""

import json
from typing import Any, NamedTuple

from jinja2 import TemplateError

from photofinish.datasets.text_files import open_text, wrong_encoding
from photofinish.errors import InputError, one_line
from photofinish.loading.model_files import existing_file

MAX_PROMPTS, MAX_CHARACTERS = 10_000, 2**24
KEYS = ("messages", "prompt", "text")
FORMS = 'give a string, {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}'


class Prompt(NamedTuple):
    """A text or a list of chat messages, and its tokens."""

    given: str | list[dict[str, Any]]
    tokens: list[int]


def encode(prompt: Any, tokenizer: Any) -> list[int]:
    """Tokenizes a text as it is, or a list of chat messages with the model's template."""
    if isinstance(prompt, str):
        return tokenizer(prompt, verbose=False)["input_ids"]
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def read_prompts(
    name: str, encoding: str | None, tokenizer: Any, context: int | None
) -> list[Prompt]:
    with open_text(existing_file(name), encoding) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if "\0" in text:
        raise InputError(f"{name} {wrong_encoding(encoding)}")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(text) > MAX_CHARACTERS or len(lines) > MAX_PROMPTS:
        raise InputError(
            f"{name} may have {MAX_PROMPTS:,} prompts and {MAX_CHARACTERS:,} characters; "
            "give a sample of it"
        )
    if not lines:
        raise InputError(f"{name} has no prompts; on each line, {FORMS}")
    return [_prompt(line, f"line {n} of {name}", tokenizer, context) for n, line in lines]


def _prompt(line: str, place: str, tokenizer: Any, context: int | None) -> Prompt:
    try:
        given = _text_or_messages(json.loads(line))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{place} is not JSON ({one_line(error)}); on each line, {FORMS}"
        ) from None
    if not given:
        raise InputError(f"{place} has no prompt; on each line, {FORMS}")
    if not isinstance(given, str) and not tokenizer.chat_template:
        raise InputError(
            f"{place} has chat messages, and the model has no chat template; give plain texts, "
            "or a --tokenizer that has one"
        )
    try:
        tokens = encode(given, tokenizer)
    except (TemplateError, TypeError) as error:
        raise InputError(f"the tokenizer refuses {place} ({one_line(error)}); correct it") from None
    if not tokens or (context and len(tokens) > context):
        room = f"1 to {context}" if context else "1 or more"
        raise InputError(f"{place} has {len(tokens)} tokens, and the model takes {room}; edit it")
    return Prompt(given, tokens)


def _text_or_messages(value: Any) -> str | list[dict[str, Any]] | None:
    """Finds a line's prompt. A last message of the assistant is the answer, and is left out."""
    if isinstance(value, dict):
        fields = {key.strip().lower(): each for key, each in value.items()}
        value = next((fields[key] for key in KEYS if fields.get(key)), None)
    if isinstance(value, str):
        return value
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        return None
    messages = [{key.lower(): field for key, field in each.items()} for each in value]
    for message in messages:
        has_content = isinstance(message.get("content"), str) or "tool_calls" in message
        if not (isinstance(message.get("role"), str) and has_content):
            return None
        message["role"] = message["role"].lower()
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages
