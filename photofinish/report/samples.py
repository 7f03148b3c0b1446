"""Sets the text that a language model's winner wrote beside the text that its baseline wrote."""

import itertools
import textwrap
from dataclasses import dataclass

from photofinish.report.sections import Section
from photofinish.report.text import escape, one_line, table

# Of a long prompt, only the end is shown, which is what the texts continue.
MAX_PROMPT_LENGTH = 200
BRIEF_WIDTH, BRIEF_LINES, HEADER_LINES = 46, 3, 2


@dataclass(frozen=True)
class SideBySide:
    """A prompt, and each of two variants' continuation of it by the variant's name."""

    prompt: str
    texts: dict[str, str]


def side_by_side(section: Section) -> SideBySide | None:
    """Compares the first group that has texts and another winner than its baseline."""
    for group in section.groups:
        rows = [group.baseline, *group.leaders[:1]]
        samples = {row.name: row.sample for row in rows if row and row.sample and row.sample.prompt}
        if len(samples) == 2:
            prompt = str(next(iter(samples.values())).prompt)
            shown = (
                prompt if len(prompt) <= MAX_PROMPT_LENGTH else f"…{prompt[-MAX_PROMPT_LENGTH:]}"
            )
            return SideBySide(shown, {name: each.text or "" for name, each in samples.items()})
    return None


def in_markdown(section: Section) -> str:
    if not (found := side_by_side(section)):
        return ""
    headers, texts = ([escape(e) for e in side] for side in (found.texts, found.texts.values()))
    body = table(headers, [texts], ["left", "left"])
    return f"**What the baseline and the winner wrote**\n\nPrompt: {escape(found.prompt)}\n\n{body}"


def briefly(section: Section, max_lines: int) -> str:
    """Returns the start of both texts as a table for a terminal, if a line of them fits."""
    count = min(BRIEF_LINES, max_lines - HEADER_LINES)
    if count < 1 or not (found := side_by_side(section)):
        return ""
    columns = (
        textwrap.wrap(one_line(text), BRIEF_WIDTH, max_lines=count, placeholder=" …") or [""]
        for text in found.texts.values()
    )
    lines = [list(map(escape, line)) for line in itertools.zip_longest(*columns, fillvalue="")]
    return table([f"{escape(name)} wrote" for name in found.texts], lines, ["left", "left"])
