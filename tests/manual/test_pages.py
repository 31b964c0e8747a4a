"""What the pages name must exist."""

import ast
import re

import pytest

from manual import cli_reference
from manual.pages import PAGES, blocks, command_lines, text_of
from support import ROOT
from support.commands import commands


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_command_reference_is_current():
    assert text_of("cli") == cli_reference.page(), "nox -s docs writes it anew"
    assert "| `--size HxW` | Input height x width" in text_of("cli")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text_of(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_and_the_index_lead_to_every_page():
    linked = re.findall(r"([\w-]+)\.md", text_of("README") + text_of("index"))
    assert {"README", *linked} >= set(PAGES)


@pytest.mark.parametrize("page", sorted(set(PAGES) - {"backend"}))
def test_examples_are_python_and_use_their_commands_flags(page):
    for code in blocks(page, "python"):
        ast.parse(code)
    for words in command_lines(page):
        _, parameters = commands().get(words[0], commands()[""])
        known = {flag for each in parameters for flag in each.flags}
        assert {word for word in words if word.startswith("-")} <= known


def test_the_errors_to_look_up_are_ones_that_are_raised():
    files = [*ROOT.glob("core/**/*.py"), *ROOT.glob("plugins/*/graphport_*/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?) \|", text_of("troubleshooting"), re.M)
    quoted = re.findall(r"`(.*?)`", "".join(cells))
    assert len(quoted) > 20
    assert not [words for words in quoted if words not in texts]
