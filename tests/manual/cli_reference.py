"""Writes docs/reference/cli.md from the parsers. Run by `nox -s docs`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from support import ROOT
from support.commands import commands

PAGE = ROOT / "docs/reference/cli.md"
SHARED = ("--json",), ("--debug",), ("--verbose",)
INTRODUCTION = """\
# Command reference

`nox -s docs` writes this page from the code, with every plugin of this repository installed.
[Commands](commands.md) says how they are used. All take `--help`, `--json`, `--debug` and
`--verbose`. A flag whose value ends in `...` takes several.
"""


def row(parameter, has_topics):
    spelling = " ".join(filter(None, [", ".join(parameter.flags), parameter.value]))
    cells = [f"`{spelling}`", parameter.help.replace("<", "&lt;")]
    cells += [parameter.topic] * has_topics
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page():
    lines, converting = [INTRODUCTION], commands()[""][1]
    for name, (summary, parameters) in commands().items():
        usage = ["convert", name]
        for each in parameters:
            if each.required or not each.flags:
                word = " ".join([*each.flags[:1], each.value])
                usage.append(word if each.required else f"[{word}]")
        lines += [f"## `convert {name or 'SOURCE'}`", "", summary, ""]
        lines += ["```text", " ".join(filter(None, usage)), "```", ""]
        listed = [each for each in parameters if each.flags not in SHARED]
        shared = [each for each in listed if name and each.flags and each in converting]
        if len(shared) > 5:
            flags = ", ".join(f"`{each.flags[0]}`" for each in shared)
            lines += [f"As for a conversion: {flags}.", ""]
            listed = [each for each in listed if each not in shared]
        if listed:
            topics = any(each.topic for each in listed)
            lines += ["| | Meaning |" + " Topic |" * topics, "|---|---|" + "---|" * topics]
            lines += [*(row(each, topics) for each in listed), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
