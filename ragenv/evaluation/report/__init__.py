"""One HTML file that shows runs and evaluations, and needs nothing else to open."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from ragenv.evaluation.report.data import collect
from ragenv.files.text import write_text


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    files = resources.files(__name__)
    page, style, *scripts = (
        (files / name).read_text("utf-8")
        for name in ("page.html", "page.css", "charts.js", "episodes.js", "page.js")
    )
    script = "\n".join(scripts)
    # Text reaches the page only as JSON with no "<" in it, and only this one script may run.
    data = json.dumps([collect(folder) for folder in folders], separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    path = out or folders[0] / "report.html"
    write_text(
        path, Template(page).substitute(style=style, script=script, data=data, digest=digest)
    )
    return path
