import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part imports only those before it. The plug-ins come last, so the core cannot import them.
LAYERS = [
    *("errors", "folders", "interfaces", "registry", "cache", "older_logs", "results"),
    *("growing_file", "result_file", "hub", "request", "ranking"),
    *("report", "diagnosis", "progress", "packages", "machine", "user_files", "compiling"),
    *("processes", "measure", "compare", "datasets", "catalog"),
    *("inference", "generation", "training", "copyout", "estimation", "runs", "cluster"),
    *("option_values", "arguments", "sweep_file", "api", "measuring", "cli", "__main__"),
    *("backends", "models"),
]


def test_imports_point_one_way():
    upward = []
    files = [
        path for top in ("photofinish", "backends", "models") for path in (ROOT / top).rglob("*.py")
    ]
    for path in set(files) - {ROOT / "photofinish/__init__.py"}:
        own = next(
            part for part in path.relative_to(ROOT).with_suffix("").parts if part != "photofinish"
        )
        for node in ast.walk(ast.parse(path.read_text())):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            aliases = node.names if isinstance(node, ast.Import | ast.ImportFrom) else []
            for top, part, *_ in (f"{prefix}{alias.name}.".split(".") for alias in aliases):
                if top == "photofinish" and part in LAYERS[LAYERS.index(own) + 1 :]:
                    upward.append(f"{path.name} imports {part}")
    assert len(files) > 40
    assert upward == []


def test_no_shared_code_branches_on_a_scenario_or_a_variants_name():
    branch = re.compile(r"""\.(scenario|backend|model)( [!=]= | (not )?in \(|\.startswith\()["']""")
    files = (ROOT / "photofinish").rglob("*.py")
    assert branch.search('if row.scenario == "training"')
    # The format itself tells predicted rows from measured ones.
    assert [path.name for path in files if branch.search(path.read_text())] == ["results.py"]
