"""The size of a request. Exports hold this file, so it imports nothing else of photofinish."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """`phase` is `both`, or `prefill` or `decode` to time that alone.

    Where prompts differ in length, `prompt_tokens` is that of the longest.
    """

    prompt_tokens: int
    new_tokens: int
    beams: int = 1
    phase: str = "both"
