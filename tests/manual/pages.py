"""The manual's pages, and the commands on them."""

import re
import shlex

from support import ROOT

PAGES = {path.stem: path for path in (*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md")))}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.S | re.M)


def command_lines(page):
    """The arguments of each `convert` in the page's shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("&&", "\n").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in commands if words and words[0].endswith("convert")]
