"""The manual's commands run, its links resolve, and its figures match the files in results/."""

import contextlib
import functools
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import language
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import top_k_accuracy_score

from photofinish.cli.commands import main
from photofinish.cli.parser import parser
from photofinish.results.schema import read_results
from photofinish.runs.server import start_server

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
# A block whose first line is a comment such as "# models.py" is a file for the reader to save.
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml))\n")

# These options are appended to a command, where they replace the manual's own values. A row with
# one timed call has no interval, so a busy machine cannot make `compare` call it slower.
FEW_CALLS = "--device cpu --threads 1 --warmup 0 --iterations 1 --final-pairs 0"
SMALL = {
    "run": f"{FEW_CALLS} --batch-sizes 2 --examples 8",
    "capacity": f"{FEW_CALLS} --batch-sizes 1 --examples 8 --instances 1 --trial-seconds 0.02",
    "generate": f"{FEW_CALLS} --batch-sizes 1 --examples 1 --prompt-tokens 4 --new-tokens 2",
    "train": f"{FEW_CALLS} --batch-sizes 2 --examples 8 --no-advice",
    "copyout": FEW_CALLS,
    "estimate": "--batch-sizes 2",
    "compare": "--fail-above 1000",
}
# These options are appended only to a command that has the word of their key.
SMALL_WITH = {
    "--max-p99-ms": "--max-p99-ms 5000",
    "--params": "--totals-gb 0.001",
    "--rematch": "--rematch 2",
    "--processes": "--processes 2",
    "--train": "--seq-len 16 --precisions mixed",
    "--memory-gb": "--prompt-tokens 4 --new-tokens 2",
    "photos": "--input-shape 3,32,32",
}
# A tiny checkpoint stands in for the large models, each of which would take about 20 s.
STAND_INS = {"gpt2": "my-llm", "llama3-1b": "my-llm"}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """Return the language and the text of each code block."""
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def command_lines(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def is_runnable(kind, block):
    return kind == "bash" and not block.startswith("# Needs ")


def shrunk(arguments):
    added = SMALL.get(arguments[0], "").split()
    for word, options in SMALL_WITH.items():
        if word in arguments:
            added += options.split()
    if arguments[0] in ("run", "capacity", "generate") and not {"--backends", "--config"} & set(
        arguments
    ):
        added += ["--backends", "eager-fp32"]
    return [STAND_INS.get(word, word) for word in arguments] + added


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the files that the manual's examples name."""
    project = tmp_path_factory.mktemp("project")
    for page in PAGES:
        for _, block in blocks(page):
            if named := FILE_NAME.match(block):
                (project / named[1]).write_text(block)
    random = np.random.default_rng(0)
    for label in ("cat", "dog"):
        (folder := project / "photos" / label).mkdir(parents=True)
        for index in range(8):
            pixels = np.full((32, 32, 3), random.integers(256, size=3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{index}.jpg")
    language.checkpoint("llama", project).rename(project / "my-llm")
    (project / "book.txt").write_text("the quick brown fox jumps over the lazy dog " * 20)
    return project


@pytest.fixture(scope="module")
def server(environment, project):
    """One fork server for all pages. It starts in the project, where relative paths begin."""
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(project):
            server = stack.enter_context(start_server())
        yield server


@pytest.fixture
def in_project(project, shared_server, monkeypatch):
    """Enter the project, and afterwards remove the results and the export that a page made."""
    monkeypatch.chdir(project)
    monkeypatch.setenv("PHOTOFINISH_HOME", str(project))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("predict", None)
    shutil.rmtree(project / "deploy", ignore_errors=True)
    for file in result_files(project):
        file.unlink()


def result_files(project):
    return [*project.glob("*.json"), *project.glob("results/*.json")]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(is_runnable(*b) for b in blocks(page))], ids=name_of
)
@pytest.mark.usefixtures("in_project")
def test_the_examples_of_a_page_run_in_their_order(page, project, api, monkeypatch, capsys):
    few_calls = {"device": "cpu", "threads": 1, "iterations": 1, "final_pairs": 0}
    benchmark = functools.partial(api.benchmark, backends=["eager-fp32"], **few_calls)
    train = functools.partial(api.train, batch_sizes=[2], no_advice=True, **few_calls)
    short = {
        "backends": ["eager-fp32"],
        "batch_sizes": [1],
        "instances": [1],
        "trial_seconds": 0.02,
    }
    monkeypatch.setattr(api, "capacity", functools.partial(api.capacity, **short, **few_calls))
    monkeypatch.setattr(api, "benchmark", benchmark)
    monkeypatch.setattr(api, "train", train)
    variables = {}
    for kind, block in blocks(page):
        if kind == "python" and not FILE_NAME.match(block):
            exec(block, variables)
        elif is_runnable(kind, block):
            for program, *arguments in command_lines(block):
                assert program == "photofinish", "start this block with '# Needs ...'"
                assert main(shrunk(arguments)) == 0, (arguments, capsys.readouterr().err)
    for row in (row for file in result_files(project) for row in read_results(file).rows):
        needs_gpu = row.backend == "triton"
        assert row.status == ("unavailable" if needs_gpu else "ok"), (row.name, row.reason)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_that_cannot_run_here_name_real_scripts_and_options(page):
    needy = [text for kind, text in blocks(page) if kind == "bash" and not is_runnable(kind, text)]
    for words in (words for block in needy for words in command_lines(block)):
        if "photofinish" in words:
            parser().parse_args(words[words.index("photofinish") + 1 :])
        elif words[:2] == ["python", "-m"]:
            module = ROOT / words[2].replace(".", "/")
            assert module.with_suffix(".py").is_file() or (module / "__main__.py").is_file(), words
        elif words[0] in ("bash", "python"):
            assert (ROOT / words[1]).is_file(), words


def test_the_example_metric_is_installed_by_entry_point_and_decides(tmp_path, start_cli):
    scores, labels = np.random.default_rng(0).random((40, 4), np.float32), np.arange(40) % 4
    np.savez(data := tmp_path / "scores.npz", x=scores, y=labels)
    (tmp_path / "net.py").write_text("from torch.nn import Identity\n")
    options = f"{FEW_CALLS} --outputs classes --batch-sizes 8 --backends eager-fp32 --metric top2"
    out = tmp_path / "run.json"
    process = start_cli(
        "run", f"{tmp_path}/net.py:Identity", "--data", data, "--out", out, *options.split()
    )
    printed, errors = process.communicate()
    assert process.returncode == 0, errors
    (row,) = read_results(out).rows
    expected = top_k_accuracy_score(labels, scores, k=2)
    assert row.quality.metric == "top2"
    assert row.quality.metrics["top2"].value == pytest.approx(expected)
    assert "top-2 accuracy" in printed.lower()


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)\) \|", prose(ROOT / "README.md")))
    assert listed == {name_of(page) for page in PAGES if page.parent.name == "docs"}


def test_the_reference_has_every_option_and_no_other():
    (commands,) = (action.choices for action in parser()._actions if action.dest == "command")
    actions = [action for each in [parser(), *commands.values()] for action in each._actions]
    options = {flag for action in actions for flag in action.option_strings} - {"-h"}
    assert set(re.findall(r"--[a-z][\w-]*", prose(ROOT / "docs/cli.md"))) == options


def test_the_generated_pages_are_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/generate_figures.py"))
    for page, text in script["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, "run scripts/generate_figures.py"
