"""What a sandboxed program may use."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ragenv.validation import Settings


class SandboxSettings(Settings):
    isolation: Literal["auto", "landlock", "bubblewrap", "none"] = "auto"
    """`auto` takes Landlock, else bubblewrap, else refuses. `none` lets code do all that you can."""
    seconds: PositiveFloat = 10.0
    """Wall time for one run or one test."""
    memory_mib: int = Field(default=1024, ge=32)
    """Address space, on top of the interpreter's and the loaded packages'."""
    disk_mib: PositiveInt = 16
    """All files together."""
    output_bytes: int = Field(default=16_384, ge=256)
    """What is kept of a run's output."""
    packages: tuple[str, ...] = ("numpy", "sympy")
    """The installed packages that code may import, with those they need. They are loaded once."""
    persistent: bool = False
    """Variables and files last from one call to the next, within an episode."""
    prelude: str = ""
    """Code that runs silently before each program, such as `from math import *`."""
