"""Read the manual: each page's code blocks, inline code, links and headings."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

# What a comment on the line before a block may say: `<!-- test: needs a GPU -->`.
NEEDS_GPU = "needs a GPU"
NEEDS_RANKS = "needs several ranks"
NEEDS_NEW_PROCESS = "needs a new process"
_COMMENT = re.compile(r"<!-- test: (.*) -->")


def each_page(pages=PAGES):
    """Run a test once for each page."""
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@dataclass(frozen=True)
class Block:
    """A fenced code block. `line` is the number of its opening fence, counted from 1."""

    language: str
    code: str
    line: int
    needs: str | None


@cache
def _tokens(page: Path) -> list[Token]:
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def _inline_tokens(page: Path, kind: str) -> list[Token]:
    children = [child for token in _tokens(page) for child in token.children or ()]
    return [child for child in children if child.type == kind]


def code_blocks(page: Path, language: str | None = None) -> list[Block]:
    """Return the blocks of one language, or by default all of them."""
    lines = page.read_text().splitlines()
    blocks = []
    for token in _tokens(page):
        if token.type == "fence" and language in (None, token.info):
            fence_index = token.map[0]
            comment = _COMMENT.fullmatch(lines[fence_index - 1].strip())
            needs = comment[1] if comment else None
            blocks.append(Block(token.info, token.content, fence_index + 1, needs))
    return blocks


def inline_code(page: Path) -> list[str]:
    return [token.content for token in _inline_tokens(page, "code_inline")]


def links(page: Path) -> list[str]:
    return [token.attrs["href"] for token in _inline_tokens(page, "link_open")]


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives to the headings. It numbers the repeats."""
    tokens = _tokens(page)
    found, repeats = set(), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            found.add(f"{anchor}-{repeats[anchor]}" if repeats[anchor] else anchor)
            repeats[anchor] += 1
    return found
