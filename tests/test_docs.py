"""The manual's examples run, a page at a time and in order, in a scratch folder."""

import pkgutil
import re
import sys
import tomllib
from pathlib import Path

import pytest
from manual import BLOCK, PAGES, ROOT, figure_of, run_examples

import posterity as po

LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)")


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run_examples(page)
    if figure := figure_of(page):
        assert Path(figure).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"::: posterity\.(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(po.__all__)


def test_the_members_that_the_api_reference_names_exist():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    classes = re.findall(r"::: posterity\.(\w+)\n +options:\n +members: \[([^]]*)", page)
    assert len(classes) > 10
    for name, members in classes:
        assert set(re.findall(r"\w+", members)) <= set(dir(getattr(po, name)))


def test_the_map_of_the_papers_names_what_exists():
    rows = re.findall(r"^\|.*", (ROOT / "docs/paper-map.md").read_text(encoding="utf-8"), re.M)
    names = re.findall(r"`([\w.]+)`", "".join(rows))
    assert len(names) > 40
    for name in names:
        assert pkgutil.resolve_name(f"posterity.{name}") is not None


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    listed = [name for name in map(name_of, PAGES[1:]) if not name.startswith(("gallery", "index"))]
    assert [name for name in listed if f"(docs/{name})" not in readme] == []


def test_the_gallery_lists_every_example():
    examples = {page.name for page in ROOT.glob("docs/gallery/*.md")} - {"index.md"}
    index = (ROOT / "docs/gallery/index.md").read_text(encoding="utf-8")
    assert examples <= set(LINK.findall(index))


def test_the_version_is_the_newest_in_the_changelog():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == version
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
