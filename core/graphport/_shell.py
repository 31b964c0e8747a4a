"""Commands as the user types them."""

import os
import shlex
import subprocess
from collections.abc import Sequence


def shell_line(words: Sequence[str]) -> str:
    """A command, quoted for the user's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
