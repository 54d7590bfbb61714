"""The tests that docs/how-to/testing.md shows."""

import re
from pathlib import Path

from tests.integration.programs import python

PAGE = Path(__file__).parents[2] / "docs" / "how-to" / "testing.md"


def test_each_of_them_passes(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    for number, block in enumerate(blocks):
        (tmp_path / f"test_{number}.py").write_text(block, encoding="utf-8")
    assert f"{len(blocks)} passed" in python(tmp_path, "-m", "pytest", "-q")
