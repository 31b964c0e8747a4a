"""Building and installing the distributions as a user does."""

import os
import re
import shutil
import sys
from functools import partial

from support import ROOT
from support.running import output_of

#: The plugins that every documented way to install brings.
ALWAYS = ("batch", "cache", "compare", "diagnostics", "quantize", "rounding", "run", "tune")
# An install takes as long as its downloads do.
check_output = partial(output_of, timeout=None)


def committed_copy(folder):
    """The distributions' files as they are now, in a repository of their own."""
    for name in ("core", "plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    settings = ("user.name=test", "user.email=test@example.org", "commit.gpgsign=false")
    identity = [word for setting in settings for word in ("-c", setting)]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        check_output("git", *command, cwd=folder)
    return folder


def git_url(repository):
    return "git+" + repository.as_uri().replace("file:///", "file://localhost/")


def build_wheels(checkout, wheels):
    pinned = {**os.environ, "GRAPHPORT_PIN_SIBLINGS": "1"}
    folders = [checkout, *(path.parent for path in checkout.glob("plugins/*/pyproject.toml"))]
    check_output(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", wheels, *folders, env=pinned
    )
    return wheels


def pip(scripts, *arguments, **settings):
    return check_output(scripts / "python", "-m", "pip", *arguments, **settings)


def install(scripts, *arguments, **settings):
    """Returns the siblings that pip sought on an index."""
    log = pip(scripts, "install", "-vv", "--no-compile", *arguments, **settings)
    assert "to search for versions of pluggy" in log, "the log no longer shows what pip seeks"
    return re.findall(r"to search for versions of (graphport\S*)", log)
