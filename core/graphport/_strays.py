"""Files that turn up among a user's own: what systems leave, and what failed downloads leave."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from graphport._errors import RequestError
from graphport._scratch.workspace import is_workspace

_LITTER = re.compile(
    r"\.DS_Store|\._.*|__MACOSX|Icon\r|(eh)?Thumbs\.db|desktop\.ini|.*:Zone\.Identifier"
    r"|\$RECYCLE\.BIN|System Volume Information|@eaDir",
    re.IGNORECASE,
)
# How each starts, what it is, and what to do.
_FAILED_DOWNLOADS = (
    (rb"\Z", "is empty", "Download or copy it again."),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the file that it points to",
        "Run `git lfs pull` in its repository.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|\?xml)",
        "is an HTML or XML page, as a failed download leaves",
        "Open the link in a browser: it may need a login or a confirmation.",
    ),
)


def is_litter(path: Path) -> bool:
    """Whether a file manager, an archiver or a running conversion has put this in its folder."""
    return bool(_LITTER.fullmatch(path.name)) or is_workspace(path)


def refuse_failed_download(path: Path) -> None:
    """For a file that could not be read: say so if it is empty, a web page or a Git LFS pointer."""
    with suppress(OSError):
        if not path.is_file():
            return
        with path.open("rb") as file:
            head = file.read(512)
        for start, predicate, fix in _FAILED_DOWNLOADS:
            if re.match(start, head):
                raise RequestError(f"{path} {predicate}.", fix)
