"""Prints what a run has found, model by model, and what to do next."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from photofinish.report.conclusions import verdict
from photofinish.report.markdown import report
from photofinish.report.sections import Section, eligible_variant, sections
from photofinish.report.views import ranked_view, table_view
from photofinish.results.writer import ResultFile
from photofinish.storage.paths import shortest

# A file, a scenario and a model whose rows are all there.
Done = tuple[ResultFile, str, str]


def print_results(finished: Iterator[Done], files: Sequence[ResultFile], details: bool) -> int:
    """Prints each model's tables as they come, and the winners at the end."""
    done: dict[Done, list[Section]] = {}
    try:
        for each in finished:
            done[each] = sections_of(*each)
            print(report(done[each]), flush=True)
    except BaseException:
        if kept := [file for file in files if file.rows]:
            out = f" --out {shlex.quote(str(shortest(kept[0].path)))}" if len(files) == 1 else ""
            print(f"Finished rows are kept; to go on, add --resume{out}", file=sys.stderr)
        raise
    finally:
        found = [section for each in done.values() for section in each]
        if found:
            print(_closing(found, [file for file in files if file.rows]), flush=True)
    return 0 if all(map(succeeded, found)) else 1


def sections_of(file: ResultFile, scenario: str, model: str) -> list[Section]:
    rows = [row for row in file.rows.values() if (row.model, row.scenario) == (model, scenario)]
    return sections(replace(file.results, rows=rows))


def succeeded(section: Section) -> bool:
    return any(row.is_baseline and row.status == "ok" for row in section.rows)


def _closing(done: Sequence[Section], files: Sequence[ResultFile]) -> str:
    ranked = [each for each in done if not table_view(each)]
    lines = [f"## Fastest {eligible_variant(ranked)}", "", "```"] if ranked else ["```"]
    mixed = not all(each.checked for each in ranked)
    for section in ranked:
        flag = " (random weights)" if section.random_weights else ""
        for group in section.groups:
            state = "; sound" if mixed and group.leaders and not group.unchecked else ""
            lines.append(f"{section.name}{flag} on {verdict(group)}{state}")
    paths = [str(shortest(file.path)) for file in files]
    program = [str(shortest(Path(sys.executable))), "-m", "photofinish"]
    exports = "; --export DIR writes it out" if any(ranked_view(e).exports for e in ranked) else ""
    page = str(Path(paths[0]).with_suffix(".html"))
    next_steps = {
        "these tables again": ["report", *paths],
        "charts and sortable tables": ["report", *paths, "--out", page],
        **({f"the best row and why{exports}": ["pick", paths[0]]} if ranked else {}),
        "other models and variants": ["list"],
    }
    if ranked:
        lines.append("")
    lines += [f"Results: {', '.join(paths)}", "", "Next:"]
    lines += [f"  {shlex.join(program + words)}  # {what}" for what, words in next_steps.items()]
    return "\n".join([*lines, "```"])
