"""Imports run one way, local ones included, and the slow ones wait until they are needed."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import tscf

SOURCE = Path(tscf.__file__).parent
# A module imports only from its own layer and from earlier ones.
LAYERS = [
    ["utils"],
    ["data"],
    ["edits"],
    ["models"],
    ["result", "group_result"],
    ["reporting", "plotting"],
    ["explanation"],
    ["base", "query", "constraints", "contract", "group"],
    ["dtw", "storage"],
    ["explainers", "metrics", "testing"],
]
EXPLAINERS = [f"tscf.explainers.{p.parent.name}" for p in SOURCE.glob("explainers/*/explainer.py")]


def imports_by_module():
    paths = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {name: set() for name in paths if name != "tscf"}
    for name, imported in graph.items():
        for node in ast.walk(ast.parse(paths[name].read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names} & set(paths)
            elif isinstance(node, ast.ImportFrom) and node.module in paths:
                members = [f"{node.module}.{alias.name}" for alias in node.names]
                imported |= {member if member in paths else node.module for member in members}
    return graph


def test_imports_have_no_circle_and_follow_the_layers():
    graph = imports_by_module()
    assert "tscf.plotting" in graph["tscf.explanation"]  # That import is local.
    assert list(graphlib.TopologicalSorter(graph).static_order())
    layer = {name: number for number, names in enumerate(LAYERS) for name in names}
    for module, imported in graph.items():
        for other in imported:
            assert layer[other.split(".")[1]] <= layer[module.split(".")[1]], (module, other)


def test_nothing_imports_an_explainer_but_itself():
    assert len(EXPLAINERS) >= 3
    for module, imported in imports_by_module().items():
        for explainer in EXPLAINERS:
            if not module.startswith(explainer):
                assert not any(name.startswith(explainer) for name in imported), module


def test_importing_tscf_loads_nothing_slow():
    slow = {"numba", "pandas", "matplotlib", "pyomo", "stumpy", "sklearn", "scipy", "torch"}
    slow |= {"joblib", "narwhals"}
    script = (
        f"import sys, tscf; assert not sys.modules.keys() & {slow}\n"
        "tscf.dtw, tscf.metrics, tscf.testing, tscf.__version__, tscf.UnsupportedModelError"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
