"""Matching the file names in an annotation file with the images in a folder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from graphport.plugin import RequestError, note
from graphport_vision._finding import find_images, name_key


def locate(names: Sequence[str], folder: Path, annotations: Path) -> dict[str, Path]:
    """The image for each name: by its path below the folder, or else by a unique file name."""
    images = find_images([folder])
    by_path = {name.as_posix(): path for path, name in images.items()}
    by_key = {name_key(name): path for name, path in by_path.items()}
    by_name = defaultdict(list)
    for path in images:
        by_name[name_key(path.name)].append(path)
    written = {name: PurePosixPath(name.strip().replace("\\", "/")) for name in names}
    found = {
        name: by_path.get(str(path)) or by_key[name_key(str(path))]
        for name, path in written.items()
        if name_key(str(path)) in by_key
    }
    claims = defaultdict(list)
    for name, written_path in written.items():
        claims[name_key(written_path.name)].append(name)
    for key, claimants in claims.items():
        if len(claimants) == len(by_name[key]) == 1:
            found.setdefault(claimants[0], by_name[key][0])

    missing = [name for name in names if name not in found]
    if not found:
        example = f", such as {missing[0]}," if missing else ""
        raise RequestError(
            f"None of the images that {annotations} names{example} is in {folder}.",
            "Give the folder that these annotations belong to.",
        )
    if missing:
        note(
            f"{len(missing)} annotated images, such as {missing[0]}, "
            f"are not in {folder} and are not scored."
        )
    return found
