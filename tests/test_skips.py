import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest
def test_expected(): pytest.skip("needs a CUDA GPU")
def test_unexpected(): pytest.skip("the sandbox cannot start")
"""


def test_ci_fails_on_a_skip_that_it_does_not_expect(tmp_path):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    variables = {"CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(Path(__file__).parents[1])}  # fmt: skip
    command = [sys.executable, "-m", "pytest", "-ptests.skips", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True)
    assert b"1 failed, 1 skipped, 1 error" in done.stdout
