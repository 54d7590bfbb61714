"""mypy and pyright on `typed_usage`, from outside the checkout as a user's would run."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.integration.programs import python

USAGE = Path(__file__).with_name("typed_usage.py").read_text()
MISUSES = {n for n, line in enumerate(USAGE.splitlines(), 1) if line.endswith("# misuse")}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "usage.py").write_text(USAGE)
    return tmp_path


def test_mypy(project):
    output = python(project, "-m", "mypy", "--strict", "usage.py", status=1)
    assert set(map(int, re.findall(r"usage\.py:(\d+): error", output))) == MISUSES, output


def test_pyright(project):
    (project / "pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')
    arguments = "--outputjson", "--pythonpath", sys.executable, "usage.py"
    # The variable keeps its launcher from asking the network for a newer version.
    output = python(
        project, "-m", "pyright", *arguments, status=1, PYRIGHT_PYTHON_IGNORE_WARNINGS="1"
    )
    found = json.loads(output)["generalDiagnostics"]
    assert {each["range"]["start"]["line"] + 1 for each in found} == MISUSES, output
