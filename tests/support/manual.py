"""Reads the manual's pages as a Markdown renderer does."""

import re
import shlex
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def text(page):
    return (ROOT / page).read_text()


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(text(page))


def blocks(page, language):
    return [token.content for token in _tokens(page) if token.type == "fence" and token.info == language]


def links(page):
    """The targets of its links and images."""
    inline = [child for token in _tokens(page) for child in token.children or ()]
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """The ids that GitHub gives to its headings."""
    tokens = _tokens(page)
    titles = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def section(page, title):
    return text(page).split(f"\n## {title}\n")[1].split("\n## ")[0]


def commands(page):
    """The words of each line of its shell blocks."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return [words for line in lines if (words := shlex.split(line.removesuffix("&"), comments=True))]
