"""What a sandboxed program may use."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ragenv.config.validation import Settings


class SandboxSettings(Settings):
    isolation: Literal["auto", "landlock", "bubblewrap", "none"] = "auto"
    """This chooses how the model's code is confined. `auto` takes Landlock, or else bubblewrap, and
    refuses to run without either. `none` gives the code all of your own rights."""
    seconds: PositiveFloat = 10.0
    """One run of a program, or one test, is stopped after this many seconds."""
    memory_mib: int = Field(default=1024, ge=32)
    """A program may use this many MiB of address space, beyond what Python and its packages take."""
    disk_mib: PositiveInt = 16
    """A program's files may take this many MiB in all."""
    output_bytes: int = Field(default=16_384, ge=256)
    """This many bytes of a run's output are kept, and the rest is cut."""
    packages: tuple[str, ...] = ("numpy", "sympy", "sortedcontainers")
    """Code may import these installed packages and their dependencies, besides the standard library."""
    persistent: bool = False
    """If true, variables and files last from one call to the next within an episode."""
    prelude: str = ""
    """This code runs silently before each program. An example is `from math import *`."""
