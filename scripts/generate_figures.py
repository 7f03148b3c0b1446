"""Write docs/figures.md, and the README's verdict and tables, from the files in results/.

Usage: python scripts/generate_figures.py
"""

import re
import statistics
import string
import tempfile
import textwrap
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from photofinish.report.markdown import END, START, update_between_markers
from photofinish.report.sections import Section, sections
from photofinish.report.text import figure, ratio
from photofinish.report.verdict import verdict_paragraphs
from photofinish.results.schema import read_results

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "results"

# Each headline has its hardware, the model's usual name, a result file, a model and a batch size.
HEADLINES = [
    ("two EPYC cores", "ResNet18", "cpu-resnet18.json", "resnet18", 16),
    ("two EPYC cores", "DistilBERT", "cpu-distilbert.json", "distilbert", 1),
    ("H200", "ResNet18", "gpu-resnet18.json", "resnet18", 1),
    ("H200", "ResNet18", "gpu-resnet18.json", "resnet18", 64),
    ("H200", "DistilBERT", "gpu-distilbert.json", "distilbert", 1),
    ("H200", "DistilBERT", "gpu-distilbert.json", "distilbert", 64),
    ("H200", "BERT-base", "gpu-transformers.json", "bert", 64),
    ("H200", "ViT-B/16", "gpu-transformers.json", "vit", 64),
]


def pages() -> dict[Path, str]:
    """Return the full text that each generated page should have."""
    data = tomllib.loads((RESULTS / "figures.toml").read_text(encoding="utf-8"))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    readme = _replace_between_markers(readme, "verdict", _verdict("cpu-distilbert.json"))
    readme = _replace_between_markers(readme, "headlines", _headlines(data))
    readme = _replace_between_markers(readme, "results", _reports("cpu-*.json"))
    return {ROOT / "README.md": readme, ROOT / "docs/figures.md": _figures_page(data)}


def _figures_page(data: dict[str, Any]) -> str:
    parts = {
        kind: _reports(f"{kind}-*.json") for kind in ("gpu", "generation", "training", "copyout")
    }
    parts["capacity"] = _reports("capacity-*.json", scenario="capacity")
    parts["machines"] = _table(["name", "machine"], list(data["machines"].items()))
    for part in ("speed", "accuracy", "cost"):
        chosen = [section for section in data["section"] if section["part"] == part]
        parts[part] = "\n\n".join(map(_section, chosen))
    template = Path(__file__).with_name("figures.md.in").read_text(encoding="utf-8")
    return string.Template(template).substitute(parts)


def _section(section: dict[str, Any]) -> str:
    """Format one section of figures.toml."""
    blocks = [f"### {section['title']}", f"Hardware: {section['hardware']}."]
    if command := section.get("command"):
        blocks.append(f"```bash\n# Needs the hardware above, otherwise idle.\n{command}\n```")
    blocks.append(section["text"])
    for table in section.get("table", []):
        blocks += [_table(table["columns"], table["rows"]), table.get("text", "")]
    return "\n\n".join(block.strip() for block in blocks if block)


def _verdict(file: str) -> str:
    """Return the verdict that a run prints first."""
    (section,) = _read(file)
    return "```text\n{}\n```".format("\n".join(map(_wrapped, verdict_paragraphs(section))))


def _headlines(data: dict[str, Any]) -> str:
    (llama,) = _read("generation-gpu-llama.json")
    rates = {row.backend: figure(row.decode_tokens_per_s) for row in llama.groups[0].rows}
    further = (
        f"A model of Llama 2 7B's shape [decodes](docs/figures.md#text-generation) "
        f"{rates['compile-bf16']} tokens/s on the H200 in BF16, and {rates['compile-int4']} with "
        f"4-bit weights. On an H100, [estimates](docs/figures.md#estimates) of a training step's "
        f"memory are within {max(_errors(data, 'Estimates', 'error in memory')):.1f}% of the "
        f"measurement, and those of [a step's time](docs/figures.md#step-times) have a median "
        f"error of {statistics.median(_errors(data, 'Step times', 'its error')):.1f}%."
    )
    introduction = (
        "The table shows the fastest variant within the limits on quality, its median time per "
        "batch, and its speed-up over eager PyTorch in FP32 with a 95% interval. Each F1 is "
        "followed by its change from that baseline."
    )
    columns = ["hardware", "model", "batch", "variant", "ms", "speed-up", "F1"]
    table = _table(columns, [_headline(*headline) for headline in HEADLINES])
    return "\n\n".join([_wrapped(introduction), table, _wrapped(further)])


def _headline(hardware: str, name: str, file: str, model: str, batch_size: int) -> list[str]:
    (section,) = (each for each in _read(file) if each.model.startswith(model))
    (group,) = (each for each in section.groups if each.rows[0].batch_size == batch_size)
    winner = group.leaders[0]
    if group.unchecked:
        quality = f"not checked: {group.unchecked}"
    else:
        quality = f"{winner.quality.f1:.3f} ({winner.quality.f1_change.value:+.3f})"
    speed = [figure(winner.latency_ms.median), ratio(winner.speedup)]
    return [hardware, name, str(batch_size), f"`{winner.backend}`", *speed, quality]


def _errors(data: dict[str, Any], title: str, heading: str) -> list[float]:
    """Return the sizes of the errors in one column of a section's table, in percent."""
    (table,) = next(each["table"] for each in data["section"] if each["title"] == title)
    column = table["columns"].index(heading)
    return [float(row[column].strip("+−%")) for row in table["rows"]]


def _read(pattern: str) -> list[Section]:
    paths = sorted(RESULTS.glob(pattern))
    return [section for path in paths for section in sections(read_results(path), path.name)]


def _reports(pattern: str, scenario: str | None = None) -> str:
    """Return the blocks that `photofinish report --update` writes for the matching files."""
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "page.md"
        page.write_text(START + END)
        update_between_markers(page, [e for e in _read(pattern) if scenario in (None, e.scenario)])
        return page.read_text(encoding="utf-8").removeprefix(START).removesuffix(END).strip()


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a markdown table, with the columns that hold numbers aligned to the right."""
    rule = []
    for cells in zip(*rows, strict=True):
        numeric = all(re.match(r"[+−]?\d", cell) for cell in cells if cell)
        rule.append("--:" if numeric else "---")
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, rule, *rows])


def _wrapped(paragraph: str) -> str:
    return textwrap.fill(paragraph, 100, break_long_words=False, break_on_hyphens=False)


def _replace_between_markers(page: str, name: str, text: str) -> str:
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    before, rest = page.split(start)
    return f"{before}{start}\n\n{text}\n\n{end}{rest.split(end)[1]}"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
