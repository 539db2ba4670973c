"""The tutorial's notebook is made from its page: `python -m tests.test_tutorial` writes it anew."""

import json
import os
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

ROOT = Path(__file__).parent.parent
NOTEBOOK = ROOT / "examples/tutorial.ipynb"

# Run after the tutorial, in its kernel.
AFTERWARDS = """
import asyncio, json, signal, threading
threads, handler = set(threading.enumerate()), signal.getsignal(signal.SIGINT)
def watch(step):
    print(step.number, step.metrics["logprob_gap"], len(step.episodes))
again = ragenv_train.train(env="sokoban", model="tiny", steps=3, out="runs/a",
                           settings={"actor.lr": 1e-4, "val.groups": 4}, on_step=watch)
await asyncio.sleep(0)
assert (set(threading.enumerate()), signal.getsignal(signal.SIGINT)) == (threads, handler)
print(json.dumps([len(again.metrics), len(result.metrics), evaluation.metrics]))
"""


def notebook_of_the_page():
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    page = re.sub(r"\]\((\w+\.md)", r"](../docs/\1", page)
    cells = []
    for number, part in enumerate(re.split(r"```python\n(.*?)```", page, flags=re.DOTALL)):
        new_cell = new_code_cell if number % 2 else new_markdown_cell
        cells.append(new_cell(part.strip(), id=f"cell-{number}"))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


def test_the_notebook_is_the_page():
    assert nbformat.read(NOTEBOOK, 4) == notebook_of_the_page()


@pytest.mark.slow
def test_the_notebook_runs_in_a_real_kernel_and_its_model_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "jupyter"))
    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells.append(new_code_cell(AFTERWARDS))
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)

    _, check, training, *_, last = (c.outputs for c in notebook.cells if c.cell_type == "code")
    checked = "".join(output.get("text", "") for output in check)
    assert "seeds repeat" in checked and not re.search("failed|warning", checked), checked
    assert any("application/vnd.jupyter.widget-view+json" in o.get("data", {}) for o in training)
    printed = "".join(output.text for output in last if output.get("name") == "stdout")
    rows, tutorial_rows, figures = json.loads(printed.splitlines()[-1])
    assert rows == 4 and tutorial_rows < 100
    assert figures["success"] > 0.9 and figures["against"]["success"] < 0.4


if __name__ == "__main__":
    nbformat.write(notebook_of_the_page(), NOTEBOOK)
