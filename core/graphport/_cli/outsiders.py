"""The ``new-plugin`` and ``schema`` commands."""

from __future__ import annotations

from pathlib import Path

from graphport._cli.terminal import Terminal
from graphport._install import pip_line
from graphport._progress import stage
from graphport._registry import Registry


def new_plugin(
    terminal: Terminal, registry: Registry, /, kind: str, name: str, output: str | None = None
) -> None:
    from graphport._scaffold import write_plugin

    folder = Path(output or f"graphport-{name}")
    with stage("new-plugin"):
        files = write_plugin(registry, kind, name, folder)
    if terminal.as_json:
        terminal.json({"folder": str(folder), "files": files})
        return
    terminal.print("\n  ".join([f"Wrote {folder}", *files]))
    line = pip_line("install", "-e", f"{folder.absolute()}[test]")
    terminal.print(f"Next\n  {line}\n  Then run pytest in that folder.")


def schema(terminal: Terminal, registry: Registry, /) -> None:
    from graphport._bundle.schema import manifest_schema

    with stage("schema"):
        terminal.json(manifest_schema(registry))
