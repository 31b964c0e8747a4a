"""What both commands share: the bundles that they take, and the folder that they write."""

from __future__ import annotations

import filecmp
from collections.abc import Mapping
from pathlib import Path

from graphport import Bundle
from graphport.plugin import Request, RequestError, note, user_path, write_files
from graphport_client._plugin import FolderOptions

#: By their names in the folder: a file to copy, or a content.
Files = Mapping[str, Path | bytes]


def require_usable(bundle: Bundle) -> None:
    bundle.require_whole()
    if bundle.failed:
        raise RequestError(f"{bundle.path} has failed verification.", "Convert the source again.")
    if bundle.single_file or bundle.manifest.contract:
        raise RequestError(
            f"{bundle.path} was made for another project's program, and not as a plain bundle.",
            "Convert the source with `convert SOURCE -o DIR`.",
        )
    if not bundle.verified or bundle.manifest.assumptions:
        note(f"{bundle.verdict}.")


def choose_folder(bundle: Bundle, asked: str | None, suffix: str) -> Path:
    own = bundle.path.resolve()
    folder = user_path(asked) if asked else own.with_name(f"{own.name}-{suffix}")
    if folder.resolve().is_relative_to(own):
        raise RequestError(f"{folder} is in the bundle, which must not change.", "Give another -o.")
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise RequestError(f"A file is in the way of {folder}.", "Give another -o.")
    return folder


def write(folder: Path, files: Files, request: Request) -> None:
    """People edit these files, so one that differs is replaced only when they ask."""
    for name, content in files.items():
        path = folder / name
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            raise RequestError(f"Something else is in the way of {path}.", "Give another -o.")
        if path.exists() and not (request.read(FolderOptions).replace or _holds(path, content)):
            raise RequestError(
                f"{path} exists, and differs from the new file.",
                "Give another -o, or add --replace.",
            )
    write_files(folder, files)


def _holds(path: Path, content: Path | bytes) -> bool:
    if isinstance(content, Path):
        return filecmp.cmp(path, content, shallow=False)
    return path.read_bytes() == content
