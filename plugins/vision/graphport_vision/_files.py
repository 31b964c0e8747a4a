"""Finding a user's images: in folders, in list files, and by the names in annotation files."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from graphport.plugin import (
    Request,
    RequestError,
    ValidationSet,
    depends_on,
    note,
    pip_line,
    read_json,
    read_text,
)
from graphport_onnx.inputs import InputOptions, files_below
from graphport_vision._images import JPEG_PNG_OR_WEBP
from graphport_vision._video import is_video
from graphport_vision._yolo_data import YoloData, is_yolo_data

_HEIC = frozenset({".heic", ".heif", ".hif"})
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
    | {".pnm", ".avif", *(_HEIC if find_spec("pillow_heif") else ())}
)
# Pictures that are not read from folders; leaving them out deserves a word.
_OTHER_PICTURES = frozenset({*_HEIC, ".gif", ".jxl", ".jp2", ".dng"}) - _SUFFIXES
# Data sets have one of these for each image, and opening them all would be slow.
_LABELS = frozenset({".txt", ".json", ".xml", ".csv", ".npy", ".npz"})

T = TypeVar("T")

_TABLES = frozenset({".csv", ".tsv"})
_LISTS = frozenset({".txt", ".lst", ".list", *_TABLES})
# A file's name ends with its suffix. What follows, such as a class, is another column.
_SUFFIX = r"\.(?:jpe?g?|jfif|png|bmp|webp|tiff?|p[pg]m|avif|hei[cf])"
_FIRST_NAME = re.compile(rf"""^\s*["']?(.+?{_SUFFIX})["']?(?:$|[\s,;|])""", re.IGNORECASE)
_NAME_IN_ANY_COLUMN = re.compile(
    rf"""(?:^|[\t,;|]) *(?:"([^"]+{_SUFFIX})"|([^\t,;|"]+{_SUFFIX})) *(?:$|[\t,;|])""",
    re.IGNORECASE,
)


def shipped_photos() -> list[Path]:
    return sorted((Path(__file__).parent / "photos").glob("*.jpg"))


def name_key(name: str) -> str:
    """Equal for names that differ in case, or in how macOS composes accents."""
    return unicodedata.normalize("NFC", name).casefold()


def is_image(path: Path) -> bool:
    """By its suffix, or else by its first bytes."""
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES | _OTHER_PICTURES | _LABELS:
        return suffix in _SUFFIXES
    try:
        with path.open("rb") as file:
            return bool(JPEG_PNG_OR_WEBP.match(file.read(12)))
    except OSError:
        return False


def find_images(paths: Sequence[Path], *, or_videos: bool = False) -> dict[Path, Path]:
    """Each image among or below the paths, with its name relative to the path that led to it.

    With ``or_videos``, a folder's videos count if it has no images, since each takes long.
    """
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise RequestError(f"There is no file or folder {path}.", "Check the path.")
        if not path.is_dir():
            found[path] = Path(path.name)
            continue
        files = files_below(path)
        images = list(filter(is_image, files))
        videos = list(filter(is_video, files)) if or_videos else []
        if videos and not images:
            found.update({file: file.relative_to(path) for file in videos})
            continue
        if others := [file for file in files if file.suffix.lower() in _OTHER_PICTURES]:
            example = others[0].relative_to(path)
            note(f"Left out {len(others)} pictures of other formats in {path}, such as {example}.")
            if any(file.suffix.lower() in _HEIC for file in others):
                note(f"To read HEIC photos: {pip_line('install', 'pillow-heif')}", keep=False)
        if not images:
            kinds = ", ".join(sorted(suffix[1:] for suffix in _SUFFIXES))
            raise RequestError(f"There are no images in {path}.", f"These kinds are read: {kinds}.")
        if videos:
            note(
                f"Left out {len(videos)} videos among the images in {path}. Name them to run them."
            )
        found.update({file: file.relative_to(path) for file in images})
    return found


def named_images(paths: Sequence[Path]) -> list[Path]:
    """In the order of the lists, and each file once."""
    found: list[Path] = []
    for path in paths:
        if path.is_file() and path.suffix.lower() in {".json", *_LISTS}:
            names = _listed_names(path)
            found += _below(_folder_of(path, names), names, path)
        else:
            found += find_images([path])
    return list(dict.fromkeys(found))


def validation_images(parts: Sequence[ValidationSet]) -> list[Path]:
    """Empty if the set is not on this machine, as with most published configs."""
    for part in parts:
        depends_on(part.folder)
        depends_on(part.listing or part.folder)
    if not all(part.folder.is_dir() and (part.listing or part.folder).exists() for part in parts):
        return []
    found: list[Path] = []
    for part in parts:
        note(f"The images are those of the config's validation set, in {part.folder}.")
        if part.listing is None:
            images = [p for p in find_images([part.folder]) if p.name.endswith(part.suffix)]
            found += _subset(images, part)
            continue
        if part.suffix and part.listing.suffix.lower() != ".json":
            stems = map(str.strip, read_text(part.listing).split("\n"))
            names = [stem + part.suffix for stem in stems if stem]
        else:
            names = _listed_names(part.listing)
        found += _below(part.folder, _subset(names, part), part.listing)
    return found


def _subset(items: list[T], part: ValidationSet) -> list[T]:
    if part.indices is None:
        return items
    if isinstance(part.indices, int):
        return items[: part.indices] if part.indices >= 0 else items[part.indices :]
    if not all(isinstance(i, int) and -len(items) <= i < len(items) for i in part.indices):
        raise RequestError(
            f"The validation set has {len(items)} images, and its indices go beyond them.",
            "Correct the config, or give --images.",
        )
    return [items[index] for index in part.indices]


def labelled_data(request: Request) -> tuple[Path, Path] | None:
    """The folder of the images and their annotations, if the user gave labels."""
    given = request.read(InputOptions)
    if given.annotations is None:
        return None
    if not given.images and is_yolo_data(given.annotations):
        return YoloData.validation_images(given.annotations), given.annotations
    if len(given.images) != 1 or given.images[0].is_file():
        raise RequestError(
            "--annotations needs the one folder that its images are in.", "Give --images DIR once."
        )
    return given.images[0], given.annotations


def _listed_names(path: Path) -> list[str]:
    names = coco_names(path) if path.suffix.lower() == ".json" else _line_names(path)
    if not names:
        raise RequestError(f"{path} names no image.", "List one image file on each line.")
    return names


def coco_names(path: Path) -> list[str]:
    data = read_annotation_json(path, "a COCO annotation file")
    images = data.get("images") if isinstance(data, dict) else None
    if not isinstance(images, list) or not all(
        isinstance(image, dict) and isinstance(image.get("file_name"), str) for image in images
    ):
        raise RequestError(
            f"{path} is not a COCO annotation file.",
            "It needs the list images, with a file_name in each entry.",
        )
    return [image["file_name"] for image in images]


def _line_names(path: Path) -> list[str]:
    names: list[str] = []
    pattern = _NAME_IN_ANY_COLUMN if path.suffix.lower() in _TABLES else _FIRST_NAME
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip(" \t,;") or line.lstrip().startswith("#"):
            continue
        if match := pattern.search(line):
            names.append(next(filter(None, match.groups())))
        elif names:  # what stands above the first image is a heading
            raise RequestError(
                f"{path}, line {number}: {line.strip()[:80]!r} does not name an image.",
                "Start each line with an image file, or with # for a comment.",
            )
    return names


def _folder_of(listing: Path, names: Sequence[str]) -> Path:
    """Where the names start from: beside the list, or where data sets usually keep images."""
    split = listing.stem.rpartition("_")[2]  # instances_val2017
    bases = (listing.parent, Path(os.path.normpath(listing.parent / "..")))
    folders = [base / sub for base in bases for sub in ("", split, f"images/{split}", "images")]
    for name in names[:20]:
        for folder in (*folders, Path()):
            depends_on(_join(folder, name))
            if _join(folder, name).is_file():
                return folder
    raise RequestError(
        f"The images that {listing} names, such as {names[0]}, were not found from its folder.",
        "Give their folder as --images, or put the file into that folder.",
    )


def _below(folder: Path, names: Sequence[str], listing: Path) -> list[Path]:
    paths = [_join(folder, name) for name in names]
    for path in paths:
        depends_on(path)
    if missing := [path for path in paths if not path.is_file()]:
        raise RequestError(
            f"{len(missing)} of the {len(paths)} images that {listing} names are missing, "
            f"such as {missing[0]}.",
            "Correct the list, or give the folder itself as --images.",
        )
    return paths


def _join(folder: Path, name: str) -> Path:
    """The file of that name, or the only one whose name differs in case or composition."""
    path = folder / name.strip().replace("\\", "/")
    return path if os.path.lexists(path) else _match_case(path)


def _match_case(path: Path) -> Path:
    if path.parent == path or os.path.lexists(path):
        return path
    folder = _match_case(path.parent)
    try:
        namesakes = _names_in(folder.absolute(), folder.stat().st_mtime_ns).get(
            name_key(path.name), []
        )
    except (OSError, ValueError):
        return path
    return folder / namesakes[0] if len(namesakes) == 1 else path


@lru_cache(maxsize=64)
def _names_in(folder: Path, changed: int) -> dict[str, list[str]]:
    names = defaultdict(list)
    for entry in folder.iterdir():
        names[name_key(entry.name)].append(entry.name)
    return names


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


def read_annotation_json(path: Path, kind: str, *, masks: bool = False) -> Any:
    """Segmentations are most of a COCO file. They are left out but for ``masks``."""
    if path.is_dir() or is_yolo_data(path):
        raise RequestError(
            f"{path} is {'a folder' if path.is_dir() else 'YAML'}, and the labels must be {kind}.",
            "Give one JSON file. Only detectors also take a file for each image.",
        )
    return read_json(path, object_hook=_pack_polygons if masks else _drop_segmentation)


def _drop_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)
    return entry


def _pack_polygons(entry: dict[str, Any]) -> dict[str, Any]:
    """As arrays, which take a quarter of the memory. What is malformed stays, to be refused."""
    if isinstance(polygons := entry.get("segmentation"), list):
        with suppress(TypeError, OverflowError):
            if all(isinstance(each, list) and math.isfinite(sum(each)) for each in polygons):
                entry["segmentation"] = [array("d", each) for each in polygons]
    return entry


def closest_namesakes(name: Path, namesakes: list[Path], names: Mapping[Path, Path]) -> list[Path]:
    """Those in the same subfolder, and then those of the same case. ``names`` are relative."""
    matches = [path for path in namesakes if names[path].parent == name.parent] or namesakes
    return [path for path in matches if path.stem == name.stem] or matches


def paired_images(
    folder: Path, annotations: Path, kind: str, fix: str, *, suffix: str = "", ending: str = ""
) -> dict[Path, Path]:
    """Each image with the one of its stem in ``annotations``, at the same place if several have it.

    Args:
        folder: The images.
        annotations: The folder of their labels, which are images too.
        kind: What errors call one of those.
        fix: The next step that errors give.
        suffix: Only labels with this one count.
        ending: What a label's stem may lack of its image's.
    """
    if not annotations.is_dir() or annotations.samefile(folder):
        raise RequestError(f"{annotations} is not a folder of {kind}s.", fix)
    targets = find_images([annotations])
    by_stem = defaultdict(list)
    for path in targets:
        if path.suffix.lower().endswith(suffix):
            by_stem[name_key(path.stem)].append(path)
    images = {path: name for path, name in find_images([folder]).items() if path not in targets}
    found: dict[Path, Path] = {}
    for image, name in images.items():
        stem = name_key(name.stem)
        namesakes = by_stem[stem] or by_stem[stem.removesuffix(ending)]
        matches = closest_namesakes(name, namesakes, targets)
        if len(matches) > 1:
            raise RequestError(
                f"It is not clear whether {matches[0]} or {matches[1]} belongs to {image}.",
                "Give each image a name of its own, or both folders the same subfolders.",
            )
        found.update((image, match) for match in matches)
    if not found:
        raise RequestError(f"No {kind} in {annotations} is named like an image in {folder}.", fix)
    if left := len(images) - len(found):
        note(f"{left} images in {folder} have no {kind} and are not scored.")
    return found
