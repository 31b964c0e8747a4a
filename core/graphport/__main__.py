"""``convert``, ``graphport`` and ``python -m graphport``."""

import os
import shutil
import sys
from pathlib import Path

from graphport._cli.supervisor import supervise
from graphport._support.install import shell_line


def main() -> None:
    """Run the command line, and exit with its status."""
    sys.exit(supervise(_typed_name(), sys.argv[1:]))


def _typed_name() -> str:
    """What to call this program in hints. A bare ``convert`` may be another program."""
    script = Path(sys.argv[0])
    if script.name == "__main__.py":
        return f"{_shortest(Path(sys.orig_argv[0]))} -m graphport"
    return _shortest(script)


def _shortest(program: Path) -> str:
    found = shutil.which(program.name)
    on_path = found is not None and Path(found).parent == program.absolute().parent
    if on_path or not program.parent.parts:
        return program.name.removesuffix(".exe")
    return shell_line([os.fspath(program)])


if __name__ == "__main__":
    main()
