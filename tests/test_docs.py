"""The manual's examples run, a page at a time and in order, in a scratch folder."""

import pkgutil
import re
import shlex
import sys
from pathlib import Path

import pytest

import posterity as po
from posterity.cli.app import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)")


def commands(block):
    """The arguments of each `posterity` line. Others, such as `make` and `pip`, only set up."""
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("posterity ")]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            above = "\n" * text.count("\n", 0, block.start(2))  # so that errors name the right line
            exec(compile(above + code, page, "exec"), namespace)
        else:
            for arguments in commands(code):
                assert run(arguments) == 0, shlex.join(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"::: posterity\.(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(po.__all__)


def test_the_map_of_the_papers_names_what_exists():
    rows = re.findall(r"^\|.*", (ROOT / "docs/paper-map.md").read_text(encoding="utf-8"), re.M)
    names = re.findall(r"`([\w.]+)`", "".join(rows))
    assert len(names) > 40
    for name in names:
        assert pkgutil.resolve_name(f"posterity.{name}") is not None


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [
        page.name
        for page in PAGES[1:]
        if page.stem != "index" and f"(docs/{page.name})" not in readme
    ] == []
