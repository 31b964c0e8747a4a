"""Writes docs/reference/hooks.md from the code. Run by `nox -s docs`."""

import ast
import inspect
import re
import textwrap
import typing
from pathlib import Path

from graphport import plugin
from graphport._api import hookspecs

PAGE = Path(__file__).resolve().parents[2] / "docs/reference/hooks.md"
INTRODUCTION = """\
# Hook reference

`nox -s docs` writes this page from the code. All names are in `graphport.plugin`, and
[Writing a plugin](../extend/plugins.md) says how they are used. Hooks take no arguments.
"""
VALUES = "Source Model Capabilities Plan Conversion Artifact Availability Runner Layer Job"
VALUES += " TensorMap Argument Shell Adapter"


def markdown(text):
    return " ".join(text.replace("``", "`").split())


def members(kind):
    """Each public field and method, with its declaration and the comment or docstring."""
    found = {}
    for base in reversed(
        [each for each in kind.__mro__ if each.__module__.startswith("graphport")]
    ):
        source = textwrap.dedent(inspect.getsource(base))
        for node in ast.parse(source).body[0].body:
            if isinstance(node, ast.AnnAssign):
                above = "\n".join(source.splitlines()[: node.lineno - 1])
                comment = re.search(r"(\n *#:.*)*\Z", above)[0].replace("#:", "")
                optional = ", optional" if node.value else ""
                found[node.target.id] = (f"`{ast.unparse(node.annotation)}`{optional}", comment)
            elif isinstance(node, ast.FunctionDef) and not re.match("_(?!_call)", node.name):
                arguments = re.sub(r"^self(, )?", "", ast.unparse(node.args))
                marks = {ast.unparse(each) for each in node.decorator_list}
                call = "" if "property" in marks else f"({arguments}) -> "
                needed = ", abstract" * ("abstractmethod" in marks)
                signature = f"`{call}{ast.unparse(node.returns)}`{needed}"
                found[node.name] = (signature, ast.get_docstring(node) or "")
    return found


def section(kind):
    own = ast.get_docstring(ast.parse(inspect.getsource(kind)).body[0])
    rows = [
        "| `{}` | {} | {} |".format(name, *(markdown(cell).replace("|", "\\|") for cell in cells))
        for name, cells in members(kind).items()
    ]
    return [
        *[markdown(own or ""), ""] * bool(own),
        "| Member | Type | Meaning |",
        "|---|---|---|",
        *rows,
        "",
    ]


def page():
    lines = [INTRODUCTION]
    for name, hook in vars(hookspecs).items():
        if name.startswith("graphport_"):
            record = typing.get_args(hook.__annotations__["return"])[0].__name__
            summary, example = hook.__doc__.split("\n\n")
            lines += [
                f"## `{name}`",
                "",
                f"{markdown(summary)} It yields `{record}`.",
                "",
                markdown(example),
                "",
            ]
            lines += section(getattr(plugin, record))
    for name in VALUES.split():
        lines += [f"## `{name}`", "", *section(getattr(plugin, name))]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
