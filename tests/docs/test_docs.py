"""The docs point at things that exist."""

import re

from harness import REPO

PAGES = [*REPO.glob("*.md"), *REPO.glob("docs/*.md"), *REPO.glob("benches/*/README.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 50
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page, path, anchor)


def test_every_guarantee_names_a_test_that_exists():
    page = (REPO / "docs/guarantees.md").read_text().partition("## Running them")[0]
    rows = re.findall(r"^\| (?!Guarantee).* \| (.*) \|$", page, re.MULTILINE)
    assert len(rows) > 30
    for row in rows:
        named = re.findall(r"\[`(\w+)`\]\((.*?)\)", row)
        assert named, row
        for test, path in named:
            assert re.search(rf"(def|fn) {test}\(", (REPO / "docs" / path).read_text()), test
