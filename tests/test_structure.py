"""Imports run one way, and the slow ones wait until they are needed."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import tscf

SOURCE = Path(tscf.__file__).parent


def imports_by_module():
    graph = {}
    for path in SOURCE.rglob("*.py"):
        name = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        lines = [
            line for line in ast.parse(path.read_text()).body if isinstance(line, ast.ImportFrom)
        ]
        graph[name.removesuffix(".__init__")] = {
            line.module for line in lines if "tscf." in line.module
        }
    return graph


def test_imports_run_one_way():
    graph = imports_by_module()
    assert list(graphlib.TopologicalSorter(graph).static_order())
    for module, imported in graph.items():
        for explainer in ("tscf.explainers.glacier", "tscf.explainers.prototype"):
            if not module.startswith(explainer):
                assert not any(name.startswith(explainer) for name in imported), module


def test_importing_tscf_loads_nothing_slow():
    slow = [
        "numba",
        "pandas",
        "matplotlib",
        "pyomo",
        "stumpy",
        "sklearn",
        "scipy",
        "torch",
        "joblib",
    ]
    script = f"import sys, tscf; assert not sys.modules.keys() & {slow}; tscf.dtw, tscf.metrics"
    subprocess.run([sys.executable, "-c", script], check=True)
