"""Checks that the documentation matches the code."""

import re
import runpy
import tomllib

import pytest

from support.matrices import cells
from support.project import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]


def test_the_generated_docs_are_up_to_date():
    fresh = runpy.run_path(str(CHECKOUT / "scripts/update_docs.py"))["fresh_files"]()
    assert [path.name for path, text in fresh.items() if path.read_text() != text] == [], "run `scripts/tox -e docs`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_example_matrices_parse(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)(?:#([^)]*))?\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    for block in re.findall(r"```toml\n(.*?)```", text, re.S):
        sections = tomllib.loads(block).keys()
        if sections & {"matrix", "defaults"}:
            assert cells(block if "matrix" in sections else f"{block}\n[[matrix]]")
