import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_calls_a_tool():
    pytest.skip("needs gadget")

@pytest.mark.skipif(True, reason="needs gizmo")
def test_is_marked():
    pass

def test_is_refused():
    raise RuntimeError("running chip code here needs an emulator. Install it")

def test_wants_other_hardware():
    pytest.skip("this machine lacks avx-vnni")
"""


@pytest.mark.parametrize(("ci", "summary"), [("", "4 skipped in"), ("true", "2 failed, 1 skipped, 1 error in")])
def test_a_missing_tool_is_a_skip_except_in_ci(tmp_path, ci, summary):
    (tmp_path / "test_a.py").write_text(TESTS)
    settings = {"CI": ci, "PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "missing_tools"]
    printed = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True).stdout
    assert summary in printed
    assert all(f"needs {tool}" in printed for tool in ("gadget", "gizmo", "an emulator"))
