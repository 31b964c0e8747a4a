"""The ``new-plugin`` command: a plugin's package, written from templates."""

from __future__ import annotations

import re
from pathlib import Path
from string import Template

from graphport.plugin import (
    API_VERSION,
    Backend,
    Loader,
    Postprocessor,
    Record,
    Registry,
    RequestError,
    Shell,
    pip_line,
    stage,
)

_KINDS: dict[str, type[Record]] = {
    "backend": Backend,
    "loader": Loader,
    "postprocessor": Postprocessor,
}
_TEMPLATES = Path(__file__).with_name("templates")


def main(
    shell: Shell, registry: Registry, /, kind: str, name: str, output: str | None = None
) -> None:
    folder = Path(output or f"graphport-{name}")
    with stage("new-plugin"):
        files = _write_plugin(registry, kind, name, folder)
    if shell.as_json:
        shell.json({"folder": str(folder), "files": files})
        return
    shell.print("\n  ".join([f"Wrote {folder}", *files]))
    line = pip_line("install", "-e", f"{folder.absolute()}[test]")
    shell.print(f"Next\n  {line}\n  Then run pytest in that folder.")


def _write_plugin(registry: Registry, kind: str, name: str, folder: Path) -> list[str]:
    """Returns the files' names."""
    _check(registry, kind, name, folder)
    word = name.replace("-", "_")
    values = {
        "api": API_VERSION,
        "kind": kind,
        "name": name,
        "word": word,
        "package": f"graphport_{word}",
        "Title": name.title().replace("-", ""),
    }
    files = {}
    for home in (_TEMPLATES / "common", _TEMPLATES / kind):
        for path in sorted(home.rglob("*.template")):
            place = path.relative_to(home).with_suffix("").as_posix()
            text = Template(path.read_text(encoding="utf-8")).substitute(values)
            files[place.replace("package/", f"{values['package']}/")] = text
    for place, text in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_text(text, encoding="utf-8", newline="\n")
    return sorted(files)


def _check(registry: Registry, kind: str, name: str, folder: Path) -> None:
    if kind not in _KINDS:
        raise RequestError(f"There is no template for {kind!r}.", f"There is: {', '.join(_KINDS)}.")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise RequestError(
            f"A plugin cannot be called {name!r}.",
            "Use small letters, digits and hyphens, and start with a letter.",
        )
    taken = [p.name for p in registry.plugins] + [r.name for r in registry.all(_KINDS[kind])]
    if name in (*taken, *registry.missing_extras()):
        raise RequestError(f"The name {name} is taken.", "Choose another.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RequestError(f"{folder} exists already.", "Name a new folder with -o.")
