"""The flags that name the user's own images."""

from __future__ import annotations

from pathlib import Path

from graphport.plugin import Options, option


class PhotoOptions(Options):
    images: tuple[Path, ...] = option(
        (), "Your own images to verify with, beside the shipped photos.", metavar="DIR"
    )
