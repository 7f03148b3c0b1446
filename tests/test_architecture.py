"""Holds the source to the rules in `docs/architecture.md`. Each rule is also shown to fail."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from photofinish.results.schema import Bound
from photofinish.scenarios.table import BY_COMMAND, SCENARIOS

ROOT = Path(__file__).parents[1]
# A part imports only those before it. The plug-ins come last, so the core cannot import them.
LAYERS = [
    *("errors", "interfaces", "registry", "storage", "results", "request", "report", "system"),
    *("processes", "measure", "datasets", "loading", "quality", "tasks", "options"),
    *("scenarios", "estimation", "runs", "cluster", "cli", "api", "__main__", "backends", "models"),
]
# The tables name every scenario, and the result format knows those that it stores.
TABLES = {"scenarios.table", "report.views", "estimation.scenarios.table", "results.schema"}
# The registry finds plug-ins in these packages, and imports nothing from them.
PLUG_IN_PACKAGES = {"photofinish.backends", "photofinish.models", "photofinish.quality.metrics"}
KEYS_OF_ONE_SCENARIO = {"prompt_tokens", "new_tokens", "strategy", "layout", "optimizer"}


def modules():
    """Maps each module's name, without `photofinish.`, to its source."""
    files = (f for top in ("photofinish", "backends", "models") for f in (ROOT / top).rglob("*.py"))
    names = {".".join(f.relative_to(ROOT).with_suffix("").parts): f.read_text() for f in files}
    del names["photofinish.__init__"]
    return {name.removeprefix("photofinish."): source for name, source in names.items()}


def imports_of(source):
    """Lists what a module imports anywhere in it, or names in a string for a worker to import."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and str(node.value).rstrip(".") not in PLUG_IN_PACKAGES:
            names = re.findall(r"^photofinish\.[\w.]+", str(node.value))
        yield from (name.split(".")[1:] for name in names if name.startswith("photofinish."))


def scenario_of(parts):
    """Gives the scenario that a module belongs to, be it in `scenarios/` or a view of one."""
    after = parts[parts.index("scenarios") + 1 :] if "scenarios" in parts else []
    return after[0] if after and after[0] in {*SCENARIOS, "estimate"} else None


def upward_imports(name, source):
    above = LAYERS[LAYERS.index(name.partition(".")[0]) + 1 :]
    return [".".join(each) for each in imports_of(source) if each[0] in above]


def imports_of_other_scenarios(name, source):
    """Shared code imports no scenario, and a scenario imports only itself.

    Estimation is built on top of the scenarios, and describes every step as training does.
    """
    own = scenario_of(name.split("."))
    if name in TABLES or name.startswith("estimation."):
        return []
    return [".".join(each) for each in imports_of(source) if scenario_of(each) not in (None, own)]


def branches_on_a_scenario(name, source):
    """Finds where shared code asks for a scenario by its name, command, flag or params."""
    if name in TABLES or scenario_of(name.split(".")):
        return []
    found = []
    for node in ast.walk(ast.parse(source)):
        text = ast.unparse(node) if isinstance(node, ast.expr | ast.pattern) else ""
        if isinstance(node, ast.Attribute):
            asks = node.attr in BY_COMMAND and re.search(r"(request|args)\.\w+$", text)
        elif isinstance(node, ast.Compare | ast.MatchValue | ast.Subscript | ast.Call | ast.Dict):
            asks = _asks(node, text)
        else:
            asks = False
        if asks:
            found.append(text[:80])
    return found


def _asks(node, text):
    if isinstance(node, ast.Dict):
        operands = [key for key in node.keys if key]
        # One of a diagnosis's bounds is called capacity too.
        if {getattr(key, "value", None) for key in operands} == set(get_args(Bound)):
            return False
    elif isinstance(node, ast.Call):
        looks_up = getattr(node.func, "attr", None) in ("startswith", "endswith")
        operands = node.args[:1] if looks_up else []
    else:
        operands = [node]
    words = {c.value for each in operands for c in ast.walk(each) if isinstance(c, ast.Constant)}
    if isinstance(node, ast.Compare):
        tests_key = isinstance(node.ops[0], ast.In | ast.NotIn) and text.endswith("params")
        names_variant = re.search(r"\.(backend|model) ([!=]=|in|not in) \(?'", text)
        if (tests_key and words & KEYS_OF_ONE_SCENARIO) or names_variant:
            return True
    return bool(words & set(SCENARIOS) or ("command" in text and words & set(BY_COMMAND)))


RULES = [upward_imports, imports_of_other_scenarios, branches_on_a_scenario]


@pytest.mark.parametrize("rule", RULES)
def test_the_source_keeps_the_rule(rule):
    sources = modules()
    assert len(sources) > 100
    assert {name: found for name in sources if (found := rule(name, sources[name]))} == {}


@pytest.mark.parametrize(
    ("rule", "name", "source"),
    [
        (upward_imports, "measure.clock", "from photofinish.runs import run"),
        (upward_imports, "measure.clock", "def f():\n    import photofinish.cli.parser"),
        (upward_imports, "scenarios.inference.plan", 'Call("photofinish.estimation.calls:f")'),
        (upward_imports, "runs.run", "from photofinish.backends import eager"),
        (
            imports_of_other_scenarios,
            "scenarios.training.plan",
            "from photofinish.scenarios.generation import specs",
        ),
        (
            imports_of_other_scenarios,
            "scenarios.copyout.plan",
            'Call("photofinish.scenarios.inference.workload:build")',
        ),
        (imports_of_other_scenarios, "runs.run", "from photofinish.scenarios import training"),
        (branches_on_a_scenario, "runs.run", 'row.scenario == "training"'),
        (branches_on_a_scenario, "runs.run", 'kind in ("generation", "copyout")'),
        (branches_on_a_scenario, "runs.run", "2 if request.train else 1"),
        (branches_on_a_scenario, "runs.run", 'args.command != "train"'),
        (branches_on_a_scenario, "runs.run", '"prompt_tokens" in row.params'),
        (branches_on_a_scenario, "runs.run", '{"training": 2}.get(name, 1)'),
        (branches_on_a_scenario, "runs.run", 'match name:\n    case "inference":\n        pass'),
        (branches_on_a_scenario, "report.tables", 'row.backend == "onnx-int8"'),
    ],
)
def test_a_breach_of_the_rule_is_found(rule, name, source):
    assert rule(name, source)


def test_few_modules_lie_at_the_top_of_the_package():
    assert len(list((ROOT / "photofinish").glob("*.py"))) <= 10


def test_the_commands_and_planners_load_without_pytorch():
    script = (
        "import sys, photofinish.cli.commands, photofinish.runs.run, photofinish.runs.export\n"
        "from photofinish.scenarios.table import SCENARIOS\n"
        "[each.planner() for each in SCENARIOS.values()]\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_new_scenario_needs_its_own_file_and_a_line_in_two_tables(tmp_path):
    for folder in ("photofinish", "backends", "models"):
        shutil.copytree(ROOT / folder, tmp_path / "checkout" / folder)
    package = tmp_path / "checkout/photofinish"
    shutil.copyfile(ROOT / "tests/plugins/sorting_scenario.py", package / "scenarios/sorting.py")
    lines = {
        "scenarios/table.py": ("MODULES = (\n", '    "photofinish.scenarios.sorting",\n'),
        "report/views.py": ("TableView] = {\n", '    "sorting": inference.VIEW,\n'),
    }
    for file, (before, line) in lines.items():
        (package / file).write_text((package / file).read_text().replace(before, before + line))

    def photofinish(command):
        done = subprocess.run(
            [sys.executable, "-m", "photofinish", *command.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(package.parent)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "--length N" in photofinish("sort --help")
    photofinish("sort --length 300 --device cpu --iterations 4 --final-pairs 0 --out run.json")
    assert "mergesort" in photofinish("report run.json")
    assert '"length": 300' in photofinish("pick run.json --scenario sorting --json")
