"""The source patches nothing in Python or in a library, uses one client for HTTP, and has no import cycle."""

import graphlib
import re
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
SOURCES = [
    path
    for package in ("ragenv", "ragenv_train")
    for path in (ROOT / package).rglob("*.py")
    if path.parent != ROOT / "ragenv/sandbox/guest"  # It runs only inside the sandbox.
]


@pytest.mark.parametrize(
    ("pattern", "allowed_in", "instead"),
    [
        (r"\basyncio\.run\(", [], "Call run_async, which also works in a notebook."),
        (r"\basyncio\._|\bpythonapi\b", [], "Use a process for what must be stopped or kept apart."),
        (r"\.__(bases|class|code|init|call|new)__ \+?= ", [], "Subclass it, or wrap it."),
        (r"\bunittest\b.*\bmock\b", [], "For variables, use temporary_variables."),
        (r"(import|from) (httpx|requests|aiohttp|http\.client|urllib\.request)\b", ["http.py"], "Use HttpClient."),
    ],
)  # fmt: skip
def test_the_source_does_without(pattern, allowed_in, instead):
    found = [path.name for path in SOURCES if re.search(pattern, path.read_text("utf-8"))]
    assert SOURCES and found == allowed_in, instead


def test_no_module_imports_itself_by_way_of_others():
    """Imports for type checking and inside functions count too."""
    graph = grimp.build_graph("ragenv", "ragenv_train", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 0
