"""Progress bars, for a terminal or a notebook."""

import sys
from typing import Any

from tqdm.auto import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Otherwise tqdm starts a thread that outlives the bar.


def progress_bar(label: str | None, total: int, unit: str, done: int = 0, **options: Any) -> Any:
    """A tqdm bar on standard error. Its `disable` is true if that goes to a file."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return _Bar(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        smoothing=0,
        dynamic_ncols=True,
        disable=not (in_notebook or sys.stderr.isatty()),
        **options,
    )
