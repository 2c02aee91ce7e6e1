"""Every example, every Python block in the docs and every docstring example runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import tscf

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_blocks_of_a_page_run_in_order(page):
    names = {"__name__": "__main__"}
    exec(compile("\n".join(BLOCK.findall(page.read_text())), str(page), "exec"), names)
    results = [value for value in names.values() if isinstance(value, tscf.Explanation)]
    groups = [value for value in names.values() if isinstance(value, tscf.GroupExplanation)]
    results += [change.example for group in groups for change in group.changes]
    assert results and all(result.valid for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
@pytest.mark.slow
def test_examples_run(script, monkeypatch, capsys):
    if "import torch" in script.read_text():
        pytest.importorskip("torch")
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search("Counterfactual from|optimal", capsys.readouterr().out)


@pytest.mark.slow
def test_the_notebook_runs_and_explanations_show_themselves(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = NotebookClient(nbformat.read(ROOT / "examples/tour.ipynb", 4), timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("<img" in output.get("data", {}).get("text/html", "") for output in outputs) == 2


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(tscf.__path__, "tscf.")]
    outcomes = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(outcome.attempted for outcome in outcomes) > 8
    assert not any(outcome.failed for outcome in outcomes)
