"""The source patches nothing in Python or in a library, and uses one client for HTTP."""

import re
from pathlib import Path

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
