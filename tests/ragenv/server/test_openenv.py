import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest


def test_with_the_real_openenv():
    """OpenEnv cannot be installed beside the extra `mcp`, so the Makefile gives it its own Python."""
    is_here = importlib.util.find_spec("openenv")
    python = Path(sys.executable) if is_here else Path(sys.prefix, "openenv/bin/python")
    if not python.exists():
        pytest.skip("needs openenv")
    tests = Path(__file__).with_name("with_openenv.py")
    done = subprocess.run([python, "-m", "pytest", "-q", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
