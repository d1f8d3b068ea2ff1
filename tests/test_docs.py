"""The manual's code works: each page's Python runs in order in one namespace, its TC defines, and its commands run."""

import re
import shlex
import subprocess
import textwrap
from pathlib import Path

import pytest

import tc
from tc import cli

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(text):
    """Each block's language and code, with blank lines before it so that errors cite the page's own lines."""
    for match in FENCE.finditer(text):
        yield match[2], "\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3])


def run_command(line):
    program, *words = shlex.split(line, comments=True)
    if program == "make":  # `make test` is what runs this test, so make is only asked what it would do
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
    else:
        assert program == "tc", f"nothing runs `{line}`"
        assert cli.main(words) == 0, line


def run_page(page):
    """A TC block can call the defs of the blocks above it."""
    namespace, programs = {"__name__": "__main__"}, []
    for language, code in blocks(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "tc":
            programs.insert(0, tc.define(code, imports=programs))
        elif language == "sh":
            for line in filter(None, code.splitlines()):
                run_command(line)
        else:
            assert language == "text", f"{page.name} has a block that is marked neither as code nor as text"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./]+\.(?:md|png)|(?=#))#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (path, anchor)


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("```python\n1 / 0\n```", ZeroDivisionError),
        ("  ```tc\n  def f(\n  ```", tc.CompileError),
        ("```sh\ntc check absent.tc\n```", AssertionError),
        ("```sh\nmake absent\n```", subprocess.CalledProcessError),
        ("```\nunmarked\n```", AssertionError),
    ],
)
def test_a_broken_block_is_caught(block, error, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```text\nplain\n```\n\n{block}\n")
    with pytest.raises(error):
        run_page(page)
