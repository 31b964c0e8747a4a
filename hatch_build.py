"""Build hook, shared by every distribution here: how one requires its siblings.

A sibling asked for by bare name could be supplied by a stranger on a public index. So a build
points at the same source as its own: the checkout's folders, or the same git commit. Wheels that
are to be moved are built with GRAPHPORT_PIN_SIBLINGS=1, and pin the version instead.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class SiblingsHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        is_core = "extras" in self.config
        repository = Path(self.root).resolve()
        if not is_core:
            repository = repository.parents[1]
        pinned = os.environ.get("GRAPHPORT_PIN_SIBLINGS") == "1"
        commit = None if pinned else _cloned_commit(repository)

        def sibling(name: str) -> str:
            if pinned:
                return f"graphport-{name}=={metadata['version']}"
            if commit:
                return f"graphport-{name} @ {commit}#subdirectory=plugins/{name}"
            return f"graphport-{name} @ {(repository / 'plugins' / name).as_uri()}"

        if is_core:
            metadata["optional-dependencies"] = _extras(self.config, sibling)
        else:
            # From source the user names the core, and a second spelling of its URL would conflict.
            core = [f"graphport=={metadata['version']}"] if pinned else []
            siblings = map(sibling, self.config.get("siblings", ()))
            metadata["dependencies"] = [*core, *siblings, *self.config.get("requires", ())]


def _extras(config: dict[str, Any], sibling: Callable[[str], str]) -> dict[str, list[str]]:
    extras = {
        extra: [*map(sibling, names), *{b for n in names for b in config["builds"].get(n, ())}]
        for extra, names in config["extras"].items()
    }
    for base, flavours in config["flavours"].items():
        for extra, libraries in flavours["extras"].items():
            extras[extra] = [*extras[base], *flavours["common"], *libraries]
    extras["all"] = list({each for requirements in extras.values() for each in requirements})
    for base, rivals in config["rivals"].items():
        extras |= {extra: [*extras[base], *libraries] for extra, libraries in rivals.items()}
    for extra, libraries in config["in-place"].items():
        extras[extra] = [*map(sibling, config["extras"][extra]), *libraries]
    return {extra: sorted(requirements) for extra, requirements in extras.items()}


def _cloned_commit(repository: Path) -> str | None:
    """The URL of this commit, if pip cloned it into a folder that will be gone after the build."""
    temporary = repository.name.startswith("pip-req-build-") or repository.parent.name.startswith(
        ("pip-install-", "pip-wheel-", "pip-download-")
    )
    if not temporary or not (repository / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=repository, text=True).strip()

    # pip before 24 refuses a requirement whose URL has no host.
    origin = git("config", "remote.origin.url").replace("file:///", "file://localhost/")
    return f"git+{origin}@{git('rev-parse', 'HEAD')}"
