"""Static checks of the Markdown pages: their links and the syntax of their commands."""

import re
import shlex
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from longplay.cli.app import app

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
HTML_LINK_PATTERN = re.compile(r'(?:src|href)="([^"]*)"')


def get_page_id(page):
    return str(page.relative_to(ROOT))


@cache
def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def find_anchors(page):
    """Returns the anchors that GitHub generates for the headings of `page`."""
    tokens = parse_page(page)
    slug_counts = Counter()
    anchors = set()
    for index, token in enumerate(tokens):
        if token.type != "heading_open":
            continue
        heading = "".join(child.content for child in tokens[index + 1].children)
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        if slug_counts[slug]:
            anchors.add(f"{slug}-{slug_counts[slug]}")
        else:
            anchors.add(slug)
        slug_counts[slug] += 1
    return anchors


def find_relative_links(page):
    """Returns the target path and anchor of each relative link and image in `page`."""
    urls = []
    for block in parse_page(page):
        for token in [block, *(block.children or ())]:
            if token.type == "link_open":
                urls.append(token.attrs["href"])
            elif token.type == "image":
                urls.append(token.attrs["src"])
            elif token.type in ("html_block", "html_inline"):
                urls.extend(HTML_LINK_PATTERN.findall(token.content))
    links = []
    for url in map(urlsplit, urls):
        if not url.scheme:
            target = page.parent / (unquote(url.path) or page.name)
            links.append((target.resolve(), unquote(url.fragment)))
    return links


def find_broken_links(page):
    broken_links = []
    for target, anchor in find_relative_links(page):
        if not target.exists():
            broken_links.append(target.name)
        elif anchor and anchor not in find_anchors(target):
            broken_links.append(f"{target.name}#{anchor}")
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_missing_files_and_anchors_are_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# What `auto` does\n\n"
        "[valid](#what-auto-does) [external](https://example.com/absent) [invalid](page.md#absent)\n\n"
        "| Column |\n|---|\n| [invalid](absent.md) |\n\n"
        '<img src="absent.png">\n'
    )
    assert find_broken_links(page) == ["page.md#absent", "absent.md", "absent.png"]


def test_every_page_is_reachable_from_the_readme():
    reachable_pages = {README}
    pending_pages = [README]
    while pending_pages:
        for target, _ in find_relative_links(pending_pages.pop()):
            if target in PAGES and target not in reachable_pages:
                reachable_pages.add(target)
                pending_pages.append(target)
    assert reachable_pages == set(PAGES)


def test_shell_blocks_use_existing_commands_and_options():
    commands = get_command(app).commands
    shell_blocks = [token for page in PAGES for token in parse_page(page) if token.info == "sh"]
    lines = [line for block in shell_blocks for line in block.content.splitlines() if line.startswith("longplay ")]
    assert lines
    for line in lines:
        _, name, *arguments = shlex.split(line, comments=True)
        # This parses `arguments` and raises a usage error, without running the command.
        commands[name].make_context(name, arguments)
