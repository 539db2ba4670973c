"""Runs untrusted Python. `guest/` is what runs inside; the rest runs in the host."""

from ragenv.sandbox.interpreter import Interpreter, RunResult, Sandbox, Stopped
from ragenv.sandbox.settings import SandboxSettings

__all__ = ["Interpreter", "RunResult", "Sandbox", "SandboxSettings", "Stopped"]
