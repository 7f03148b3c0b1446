"""Prints what a run has found, model by model, and what to do next."""

import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from photofinish.report.brief import brief, command_lines
from photofinish.report.brief_tables import WIDTH
from photofinish.report.markdown import report
from photofinish.report.sections import Section, sections
from photofinish.report.text import escape
from photofinish.report.views import has_winner, ranked_view
from photofinish.results.writer import ResultFile
from photofinish.storage.paths import shortest

# A file, a scenario and a model whose rows are all there.
Done = tuple[ResultFile, str, str]
# With the lines of progress on stderr, one model's output then fills a screen of 45 lines.
MAX_LINES = 39


def print_results(finished: Iterator[Done], files: Sequence[ResultFile], details: bool) -> int:
    """Prints each model's verdict and tables as they come, and the next commands at the end."""
    done: dict[Done, list[Section]] = {}
    try:
        for each in finished:
            # Several entries of a sweep may add sections for one model.
            printed = [section.rows for section in done.get(each, ())]
            done[each] = sections_of(*each)
            found = [section for section in done[each] if section.rows not in printed]
            if details:
                print(report(found, _program()), flush=True)
                continue
            room = MAX_LINES - len(f"\n{_closing(found, [each[0]])}".splitlines())
            for section in found:
                print(brief(section, _program(), room), end="\n\n", flush=True)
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
    """Tells whether the baseline ran. A search measures that last, so there any row will do."""
    return any(row.status == "ok" for row in section.rows if row.is_baseline or row.kind.searched)


def _program() -> list[str]:
    """Returns the shortest command that starts this installation from the user's shell."""
    script = Path(sys.executable).with_name("photofinish")
    if not script.is_file():
        return [_as_command(Path(sys.executable)), "-m", "photofinish"]
    return [script.name if shutil.which(script.name) == str(script) else _as_command(script)]


def _as_command(path: Path) -> str:
    """Shortens a program's path, but not to a bare name, which the shell would search for."""
    return str(short if (short := shortest(path)).parent != Path() else path)


def _closing(done: Sequence[Section], files: Sequence[ResultFile]) -> str:
    paths = [str(shortest(file.path)) for file in files]
    steps = {"the whole report": ["report", *paths]}
    if ranked := list(filter(has_winner, done)):
        exports = any(ranked_view(each).exports for each in ranked)
        steps["choose a row to --export" if exports else "choose a row"] = ["pick", paths[0]]
    where = [f"Results: {escape(', '.join(paths))}", "(for charts: report FILE --out report.html)"]
    separator = " " if len(" ".join(where)) <= WIDTH else "\n"
    commands = command_lines([[*_program(), *words] for words in steps.values()], list(steps))
    return f"{separator.join(where)}\n{commands}"
