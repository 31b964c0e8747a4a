"""Boxes that have a file for each image: YOLO's, Pascal VOC's and labelme's."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from graphport.plugin import RequestError, note, read_text
from graphport_onnx.inputs import files_below
from graphport_vision._annotations import CocoImage, Entry, label_named, read_annotations
from graphport_vision._description import Array
from graphport_vision._files import closest_namesakes, find_images, name_key
from graphport_vision._images import exif_orientation
from graphport_vision._yolo_data import YoloData, is_yolo_data

#: Tools round, so a box may reach this share of the image past its edge.
_OVERHANG = 0.01
#: From an upright photo back to the stored one, by EXIF orientation: whether x and y are mirrored,
#: and then whether they trade places.
_MIRRORED = {2: (1, 0), 3: (1, 1), 4: (0, 1), 6: (1, 0), 7: (1, 1), 8: (0, 1)}
_SIDEWAYS = (5, 6, 7, 8)
_SUFFIXES = (".txt", ".xml", ".json")
_NAME_LISTS = ("classes.txt", "obj.names")
_YOLO_LINE = "Each line is a class number, then the centre, width and height, each from 0 to 1."


@dataclass
class _Object:
    line: int
    name: str
    #: [N, 2]. The box is the smallest that holds them.
    points: Array
    is_outline: bool = False
    ignored: bool = False


@dataclass
class _File:
    path: Path
    objects: list[_Object] = field(default_factory=list)
    #: The height and width that it states. With none, its points are shares of the image.
    size: tuple[int, int] | None = None


def has_a_file_each(annotations: Path) -> bool:
    return annotations.is_dir() or is_yolo_data(annotations)


def label_files(folder: Path, annotations: Path) -> dict[Path, Path | None]:
    """Each image that is scored, with its label file. YOLO has none for a background."""
    images = find_images([folder])
    paired = _pair(images, YoloData.labels_of(folder) if is_yolo_data(annotations) else annotations)
    of_yolo = {image.parent for image, path in paired.items() if path.suffix.lower() == ".txt"}
    scored = sorted(image for image in images if image in paired or image.parent in of_yolo)
    if left := len(images) - len(scored):
        note(f"{left} images in {folder} have no label file and are not scored.")
    return {image: paired.get(image) for image in scored}


class LabelFiles:
    """The images of a folder, with their objects of the model's classes.

    ``upright`` says whether the model sees a photo turned as its EXIF orientation says.
    """

    def __init__(
        self, labels: Sequence[str], folder: Path, annotations: Path, *, upright: bool
    ) -> None:
        self._upright, paired = upright, label_files(folder, annotations)
        suffix = next(filter(None, paired.values())).suffix.lower()
        read: Callable[[Path], _File] = _voc if suffix == ".xml" else _labelme
        if suffix == ".txt":
            data = YoloData.read(annotations) if is_yolo_data(annotations) else None
            names, pose = (data.names, bool(data.kpt_shape)) if data else _listed(annotations)
            read = partial(_yolo, names=names or labels, pose=pose)
        self.images = {
            image: read(path) if path else _File(image) for image, path in paired.items()
        }

        used = list(dict.fromkeys(o.name for each in self.images.values() for o in each.objects))
        self._labels = {name: label_named(name, labels, str(annotations), used) for name in used}
        unknown = [name for name, label in self._labels.items() if label is None]
        if len(unknown) == len(used):
            raise RequestError(
                f"{annotations} has no object of the model's classes ({', '.join(labels[:5])})."
                + f" Its own are named {', '.join(used[:5])}." * bool(used),
                "Name the classes as in the bundle's labels.txt, or convert it with --labels FILE.",
            )
        if unknown:
            note(
                f"{len(unknown)} classes that the model lacks, such as {unknown[0]}, are left out."
            )

    @property
    def has_masks(self) -> bool:
        return all(o.is_outline for each in self.images.values() for o in each.objects)

    def objects(self, path: Path, size: Sequence[int]) -> list[dict[str, Any]]:
        """As COCO has them."""
        file, found = self.images[path], []
        # Labelling tools show a photo upright. A file that states the stored size was not.
        turn = 1 if self._upright else exif_orientation(path)
        turn = 1 if turn in _SIDEWAYS and file.size == tuple(size) and size[0] != size[1] else turn
        size = size[::-1] if turn in _SIDEWAYS else size
        corner = np.array(size[::-1])
        if file.size:
            stated = CocoImage(id="", file_name="", height=file.size[0], width=file.size[1])
            stated.require_size(path, size, file.path)
        for each in file.objects:
            points = each.points if file.size else each.points * corner
            reach = 1 + _OVERHANG * corner
            if not np.all((points >= -reach) & (points <= corner + reach)):
                raise RequestError(
                    f"{file.path}, line {each.line}: this object lies outside its image, which is "
                    f"{size[0]}x{size[1]}.",
                    "Correct it, or give the images as they were annotated."
                    if file.size
                    else _YOLO_LINE,
                )
            points = np.where(_MIRRORED.get(turn, False), corner - points, points)
            points = points[:, ::-1] if turn in _SIDEWAYS else points
            start, sides = points.min(0), np.ptp(points, axis=0)
            truth = {"category_id": self._labels[each.name], "bbox": [*start, *sides]}
            truth |= {"area": sides.prod(), "iscrowd": int(each.ignored)}
            found.append(truth | {"segmentation": [points.ravel().tolist()]})
        return [truth for truth in found if truth["category_id"] is not None]


def _pair(images: dict[Path, Path], folder: Path) -> dict[Path, Path]:
    """Each image with the label file of its stem, in the same subfolder if several have it."""
    by_stem = defaultdict(list)
    kinds: dict[str, dict[Path, Path]] = defaultdict(dict)
    for image, name in images.items():
        by_stem[name_key(name.stem)].append(image)
    strays = defaultdict(list)
    for path in files_below(folder):
        if (kind := path.suffix.lower()) not in _SUFFIXES or path.name in _NAME_LISTS:
            continue
        fitting = closest_namesakes(path.relative_to(folder), by_stem[name_key(path.stem)], images)
        if len(fitting) > 1 or any(image in kinds[kind] for image in fitting):
            raise RequestError(
                f"It is not clear whether {path} belongs to {fitting[-1]}: others have its name.",
                "Give one part of the data set, or give both folders the same subfolders.",
            )
        if fitting:
            kinds[kind][fitting[0]] = path
        else:
            strays[kind].append(path)
    found = {kind: paired for kind, paired in kinds.items() if paired}
    if len(found) > 1:
        raise RequestError(
            f"{folder} has labels in several formats: {', '.join(sorted(found))}.",
            "Keep each format in a folder of its own.",
        )
    if not found:
        example = "".join(f", such as {each[0].name}," for each in list(strays.values())[:1])
        raise RequestError(
            f"No label file in {folder}{example} is named like one of the images.",
            "Give the folder of YOLO's, Pascal VOC's or labelme's files that belong to them.",
        )
    ((kind, paired),) = found.items()
    if left := strays[kind]:
        note(f"{len(left)} label files, such as {left[0]}, fit no image and are not scored.")
    return paired


def _listed(folder: Path) -> tuple[Sequence[str], bool]:
    """The names of YOLO's class numbers, and whether its lines hold keypoints."""
    places = folder, *folder.resolve().parents[:2]
    lists = (place / name for place in places for name in _NAME_LISTS if (place / name).is_file())
    data = next(filter(None, map(YoloData.found_in, places)), YoloData())
    names = (
        [each.strip() for each in read_text(path).strip().split("\n")]
        if (path := next(lists, None))
        else data.names
    )
    if not names:
        note(f"{folder} has no classes.txt or data.yaml, so its class numbers are the model's.")
    return names, bool(data.kpt_shape)


def _yolo(path: Path, names: Sequence[str], pose: bool) -> _File:
    file = _File(path)
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not (words := text.partition("#")[0].split()):
            continue
        label, *values = _numbers(words, path, line, _YOLO_LINE)
        outline = len(values) >= 6 and len(values) % 2 == 0 and not pose
        if not (outline or len(values) == 4 or len(values) > 5) or min(values[2:4]) < -_OVERHANG:
            raise RequestError(f"{path}, line {line}: this is not a box or an outline.", _YOLO_LINE)
        if label not in range(len(names)):
            raise RequestError(
                f"{path}, line {line}: {words[0]} is none of the {len(names)} class numbers.",
                "They count from 0. Name them in a data.yaml or classes.txt.",
            )
        points = np.reshape(values if outline else values[:4], (-1, 2))
        points = points if outline else points[0] + points[1] * [[-0.5], [0.5]]
        file.objects.append(_Object(line, names[int(label)], points, outline))
    return file


def _voc(path: Path) -> _File:
    text = read_text(path)
    fix = "Each object needs a name, and a bndbox with xmin, ymin, xmax, ymax."
    try:
        if "<!ENTITY" in text:  # which can ask for any amount of memory
            raise ElementTree.ParseError("it declares entities")
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise RequestError(f"{path} is not a Pascal VOC file: {error}.", fix) from error
    if root.tag != "annotation":
        raise RequestError(f"{path} is not a Pascal VOC file: it holds no annotation.", fix)
    sides = [root.findtext(f"size/{side}") or "0" for side in ("height", "width")]
    height, width = map(int, _numbers(sides, path, next(_lines(text, "<size")), fix))
    file = _File(path, size=(height, width))
    for line, each in zip(_lines(text, r"<object[\s>]"), root.findall("object"), strict=False):
        ends = [each.findtext(f"bndbox/{end}", "") for end in ("xmin", "ymin", "xmax", "ymax")]
        points = np.reshape(_numbers(ends, path, line, fix), (2, 2))
        difficult = each.findtext("difficult", "").strip().lower() in ("1", "true")
        file.objects.append(
            _Object(line, each.findtext("name", "").strip(), points, False, difficult)
        )
    return file


class _Shape(Entry):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | None = None


class _Drawing(Entry):
    shapes: list[_Shape]
    imageHeight: int | None = None  # noqa: N815
    imageWidth: int | None = None  # noqa: N815


def _labelme(path: Path) -> _File:
    fix = "It needs the list shapes, with a label and points in each. Give a COCO file by its name."
    drawing = read_annotations(_Drawing, path, "a labelme file", fix)
    file = _File(path, size=(drawing.imageHeight or 0, drawing.imageWidth or 0))
    groups: dict[object, _Object] = {}
    for line, shape in zip(_lines(read_text(path), r'"label"\s*:'), drawing.shapes, strict=False):
        points, kind = np.array(shape.points), shape.shape_type or "polygon"
        if kind in ("point", "points", "line", "linestrip"):  # which enclose nothing
            continue
        if len(points) < (3 if kind == "polygon" else 2):
            raise RequestError(
                f"{path}, line {line}: this {kind} has too few points.", "Correct it."
            )
        if kind == "circle":
            points = points[0] + math.dist(*points[:2]) * np.array([[-1], [1]])
        own = _Object(line, shape.label, points, kind == "polygon")
        key = len(groups) if shape.group_id is None else (shape.label, shape.group_id)
        if (first := groups.setdefault(key, own)) is not own:  # parts of one object
            first.points, first.is_outline = np.vstack([first.points, points]), False
    file.objects = list(groups.values())
    return file


def _numbers(words: Sequence[str], path: Path, line: int, fix: str) -> list[float]:
    try:
        return list(np.asarray_chkfinite(list(map(float, words))).tolist())
    except ValueError as error:
        raise RequestError(f"{path}, line {line}: a number is missing or wrong.", fix) from error


def _lines(text: str, pattern: str) -> Iterator[int]:
    """The line of each match, and then the last of them without end. It serves only for errors."""
    line, seen = 1, 0
    for match in re.finditer(pattern, text):
        line, seen = line + text.count("\n", seen, match.start()), match.start()
        yield line
    while True:
        yield line
