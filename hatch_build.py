"""Build hooks, shared by every distribution here: its version, and how it requires its siblings.

A sibling asked for by bare name could be supplied by a stranger on a public index. So a wheel
points at the same source as its own: the checkout's folders, or the same git commit. What is to be
moved pins the version instead: every sdist, and wheels built with GRAPHPORT_PIN_SIBLINGS=1.
"""

from __future__ import annotations

import os
import re
import runpy
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.core import load_toml
from hatchling.metadata.plugin.interface import MetadataHookInterface

REPOSITORY = Path(__file__).resolve().parent


class SiblingsHook(MetadataHookInterface):
    """Fills in the dynamic fields. In an unpacked sdist, hatchling reads PKG-INFO instead."""

    def update(self, metadata: dict[str, Any]) -> None:
        version = runpy.run_path(str(REPOSITORY / "core/graphport/_version.py"))["__version__"]
        pinned = os.environ.get("GRAPHPORT_PIN_SIBLINGS") == "1"
        commit = None if pinned else _cloned_commit()

        def sibling(name: str) -> str:
            if pinned:
                return f"graphport-{name}=={version}"
            if commit:
                return f"graphport-{name} @ {commit}#subdirectory=plugins/{name}"
            return f"graphport-{name} @ {(REPOSITORY / 'plugins' / name).as_uri()}"

        metadata["version"] = version
        if metadata["name"] == "graphport":
            metadata["optional-dependencies"] = _extras(self.config, sibling)
        else:
            # Never a URL: pip finds that in conflict with an editable core, or with the user's own
            # spelling of a git URL. The core that the user names meets the pin.
            core = f"graphport=={version}"
            siblings = map(sibling, self.config["siblings"])
            metadata["dependencies"] = [core, *siblings, *self.config["requires"]]


class SdistHook(BuildHookInterface):  # type: ignore[type-arg]
    """Makes an sdist stand alone: it pins its siblings, and holds its own copy of this file."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project, pin = self.metadata.core, f"=={self.metadata.version}"
        for requirements in (project.dependencies, *project.optional_dependencies.values()):
            requirements[:] = [re.sub(r" ?@ .*", pin, each) for each in requirements]

        original = Path(self.root, "pyproject.toml")
        self._scratch = tempfile.TemporaryDirectory()
        copy = Path(self._scratch.name, original.name)
        copy.write_bytes(original.read_bytes().replace(b"../../hatch_build.py", b"hatch_build.py"))
        files = build_data["force_include"]
        files[str(copy)] = files.pop(str(original))
        files[__file__] = "hatch_build.py"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _extras(config: dict[str, Any], sibling: Callable[[str], str]) -> dict[str, list[str]]:
    """An extra for each folder of plugins/, and those that the root's tables add."""
    siblings = {}
    for path in REPOSITORY.glob("plugins/*/pyproject.toml"):
        hooks = load_toml(str(path))["tool"]["hatch"]["metadata"]["hooks"]
        siblings[path.parent.name] = hooks["custom"]["siblings"]

    def with_siblings(names: Iterable[str]) -> set[str]:
        return {each for name in names for each in (name, *with_siblings(siblings[name]))}

    plugins = {
        name: with_siblings([name, *config["always"], *config["also"].get(name, ())])
        for name in siblings
    }
    extras = {
        extra: [*map(sibling, names), *{b for n in names for b in config["builds"].get(n, ())}]
        for extra, names in plugins.items()
    }
    for base, flavours in config["flavours"].items():
        for extra, libraries in flavours["extras"].items():
            extras[extra] = [*extras[base], *flavours["common"], *libraries]
    permissive = (extras[extra] for extra in extras.keys() - config["restricted"])
    extras["all"] = list({each for requirements in permissive for each in requirements})
    for base, rivals in config["rivals"].items():
        extras |= {extra: [*extras[base], *libraries] for extra, libraries in rivals.items()}
    for extra, libraries in config["in-place"].items():
        extras[extra] = [*map(sibling, plugins[extra]), *libraries]
    return {extra: sorted(requirements) for extra, requirements in extras.items()}


def _cloned_commit() -> str | None:
    """The URL of this commit, if pip cloned it into a folder that will be gone after the build."""
    # No standard tells a build where its source came from, so the folder is the only sign.
    # If it is missed, siblings are still required by path, and never by name.
    temporary = Path(tempfile.gettempdir()).resolve()
    folders = (REPOSITORY, *REPOSITORY.parents)
    of_pip = any(each.parent == temporary and each.name.startswith("pip-") for each in folders)
    if not of_pip or not (REPOSITORY / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=REPOSITORY, text=True).strip()

    # pip before 24 refuses a requirement whose URL has no host.
    origin = git("config", "remote.origin.url").replace("file:///", "file://localhost/")
    return f"git+{origin}@{git('rev-parse', 'HEAD')}"
