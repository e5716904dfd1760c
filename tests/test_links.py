"""Each link in the manual leads to a file and a heading, and each file is linked to."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links(page):
    """The file and the anchor of each link and image that stays in the project."""
    for span in (span for token in parse(page) for span in token.children or ()):
        address = span.attrs.get("href") or span.attrs.get("src")
        if address and "://" not in address:
            file, _, anchor = address.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    repeats = [slugs[:index].count(slug) for index, slug in enumerate(slugs)]
    return {f"{slug}-{n}" if n else slug for slug, n in zip(slugs, repeats, strict=True)}


def broken(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("# `g`, nets\n[](#g-nets) [](#nets) ![](b.png)")
    assert broken(page) == ["a.md#nets", "b.png#"]


def test_the_readme_lists_every_page():
    assert set(PAGES) - {README} - {file for file, _ in links(README)} == set()


def test_every_image_is_shown():
    shown = {file for page in PAGES for file, _ in links(page)}
    assert set(ROOT.glob("docs/images/*")) - shown == set()
