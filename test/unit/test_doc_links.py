"""Relative links in the docs point to existing files and headings."""

import re
from urllib.parse import urlsplit

import pytest

from support.doc_examples import PAGES


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in map(urlsplit, re.findall(r"\]\((\S+?)\)", page.read_text())):
        if link.scheme:
            continue
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        if link.fragment:
            assert link.fragment in list_heading_anchors(target), link.geturl()
