"""What is installed, and the pip line that adds to it from the place that it came from."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata


def shell_line(words: Sequence[str]) -> str:
    """A command, quoted for the user's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def pip_line(*words: str) -> str:
    """The command that gives ``words`` to this environment's pip."""
    return shell_line([sys.executable, "-m", "pip", *words])


def install_line(extra: str) -> str:
    """The command that installs an ``extra`` of graphport into this environment."""
    origin = json.loads(metadata.distribution("graphport").read_text("direct_url.json") or "{}")
    name = f"graphport[{extra}]"
    if "vcs_info" in origin:
        commit = origin["vcs_info"]["commit_id"]
        return pip_line("install", f"{name} @ git+{origin['url']}@{commit}")
    if "dir_info" in origin:
        return pip_line("install", f"{name} @ {origin['url']}")
    return pip_line("install", "--find-links", "FOLDER_OF_WHEELS", name)


def extras() -> list[str]:
    """The names of graphport's extras, which is all that the core knows of our own plugins."""
    names = metadata.metadata("graphport").get_all("Provides-Extra", [])
    return [name for name in names if name != "all"]
