"""Runs untrusted Python. `guest/` is what runs inside; the rest runs in the host."""

from ragenv.sandbox.session import Run, Sandbox, Session, Stopped
from ragenv.sandbox.settings import SandboxSettings

__all__ = ["Run", "Sandbox", "SandboxSettings", "Session", "Stopped"]
