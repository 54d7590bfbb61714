"""Runs the manual's code blocks, and follows its links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from workerkit import App

ROOT = Path(__file__).parent.parent
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# Pages read as one program, with `await` at the top level as in `python -m asyncio`.
RUN_PAGE = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), "page", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if waiting := eval(code):
    asyncio.run(waiting)
"""


def blocks(page, language):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [text for kind, file, text in found if kind == language and not file]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pages_with("python")
def test_python_blocks_run(page, tmp_path):
    program = "\n".join(blocks(page, "python"))
    if "\napp = App(" in program:
        program += "\nif app.deployment.sources.decorators: app.check()"
    subprocess.run(
        [sys.executable, "-c", RUN_PAGE],
        input=program,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"WORKERKIT_URL": "memory://"},
        check=True,
    )


@pages_with("toml")
def test_toml_blocks_are_valid_settings(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "workerkit.toml").write_text(text, encoding="utf-8")
        assert "default" in App(tmp_path / "workerkit.toml").deployment.policies


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.skipif(os.name != "posix", reason="its commands are for a POSIX shell")
def test_the_tutorial_works_as_written(tmp_path):
    """TEST_TUTORIAL_BIN names the `bin` folder of another installation to follow it with."""
    programs = os.environ.get("TEST_TUTORIAL_BIN") or str(Path(sys.executable).parent)
    environment = os.environ | {"PATH": programs + os.pathsep + os.environ["PATH"]}
    commands = 0
    for kind, file, text in BLOCK.findall(TUTORIAL.read_text(encoding="utf-8")):
        if file:
            (tmp_path / file).write_text(text, encoding="utf-8")
        for step in f"\n{text}".split("\n$ ")[1:] if kind == "console" else ():
            command, *expected = step.splitlines()
            done = subprocess.run(
                command, shell=True, cwd=tmp_path, env=environment, text=True, capture_output=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            for line in expected:
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"^{pattern}$", done.stdout + done.stderr, re.MULTILINE)
            commands += 1
    assert commands > 10
