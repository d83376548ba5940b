"""Each page's Python blocks run in order, in one namespace, with top-level `await`."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from docs import make_api

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks_of(page)):
        code = compile(
            block, f"<{page.name}, block {number}>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        )
        if code.co_flags & inspect.CO_COROUTINE:
            anyio.run(eval, code, namespace)
        else:
            exec(code, namespace)
    assert "fa" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_is_current_and_whole():
    assert make_api.PAGE.read_text() == make_api.page(), "Run python docs/make_api.py."
    everything = [item for module in make_api.MODULES for item in make_api.public(module).items()]
    assert [name for name, thing in everything if not make_api.own_doc(thing)] == []


def test_a_users_program_passes_strict_type_checks(tmp_path):
    """Its one deliberate mistake must be caught, or the comment that excuses it is an error."""
    command = ["-m", "mypy", "--strict", "--config-file=", "--follow-imports=silent"]
    program = Path(__file__).with_name("typed_program.py")
    done = subprocess.run(
        [sys.executable, *command, f"--cache-dir={tmp_path}", program],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
