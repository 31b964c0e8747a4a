"""Reading a JSON file of annotations, and the parts that COCO's kinds share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from graphport.plugin import RequestError, note
from graphport_vision._files import locate, read_annotation_json


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


#: Text, so that 1, 1.0 and "1" are one id.
Id = Annotated[str, BeforeValidator(_whole)]


class Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)


class CocoImage(Entry):
    id: Id
    file_name: str
    height: int | None = None
    width: int | None = None

    def require_size(self, path: Path, size: Sequence[int], annotations: Path) -> None:
        """``size`` is the height and width that the image's file was found to have."""
        if self.height and self.width and [self.height, self.width] != list(size):
            raise RequestError(
                f"{path} is {size[0]}x{size[1]}, and "
                f"{annotations} says {self.height}x{self.width}.",
                "Give the images as they were annotated, not resized or turned.",
            )


class Category(Entry):
    id: Id
    name: str


Contents = TypeVar("Contents", bound=Entry)


def read_annotations(
    form: type[Contents], path: Path, kind: str, fix: str, *, masks: bool = False
) -> Contents:
    try:
        contents = form.model_validate(read_annotation_json(path, kind, masks=masks))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise RequestError(f"{path} is not {kind} ({place}: {first['msg']}).", fix) from error
    for entries, key in (("images", "id"), ("images", "file_name"), ("categories", "id")):
        counts = Counter(getattr(each, key) for each in getattr(contents, entries, ()))
        for value, count in counts.most_common(1):
            if count > 1:
                raise RequestError(
                    f"{path} has the {key} {value} for {count} {entries}, so its annotations "
                    "cannot be told apart.",
                    "List each once, with an id of its own. Merging files often leads to this.",
                )
    return contents


def locate_images(
    images: Sequence[CocoImage], folder: Path, annotations: Path
) -> dict[Path, CocoImage]:
    paths = locate([image.file_name for image in images], folder, annotations)
    return {paths[image.file_name]: image for image in images if image.file_name in paths}


def match_categories(
    categories: Sequence[Category], used: Iterable[str], labels: Sequence[str], path: Path
) -> dict[str, int]:
    """The model's label for each category that it knows, by name. ``used`` are the objects' ids."""
    if unlisted := sorted(set(used) - {category.id for category in categories}):
        raise RequestError(
            f"{path} has objects with the category_id {unlisted[0]}, which its categories lack.",
            "List that category, or correct the ids: some tools count from 0 and others from 1.",
        )
    names = [category.name for category in categories]
    found = {c.id: label_named(c.name, labels, str(path), names) for c in categories}
    matched = {key: label for key, label in found.items() if label is not None}
    if not matched:
        raise RequestError(
            f"{path} has none of the model's classes ({', '.join(labels[:5])}). "
            f"Its own are named {', '.join(names[:5])}.",
            "Name the categories as in the bundle's labels.txt, or convert the bundle with "
            "--labels FILE to give its classes these names.",
        )
    if left := [category.name for category in categories if category.id not in matched]:
        note(f"{len(left)} categories that the model lacks, such as {left[0]}, are not scored.")
    return matched


def label_named(
    name: str, labels: Sequence[str], place: str, beside: Sequence[str] = ()
) -> int | None:
    """Case and separators may differ, unless they tell classes apart, as in K and k.

    ``beside`` are the file's other names. A class that one of those names exactly is taken.
    """

    def folded(text: str) -> str:
        return " ".join(text.replace("_", " ").replace("-", " ").casefold().split())

    fitting = [label for label, each in enumerate(labels) if each == name] or [
        label
        for label, each in enumerate(labels)
        if folded(each) == folded(name) and each not in beside
    ]
    if len(fitting) > 1:
        raise RequestError(
            f"{place}: {name!r} names several of the model's {len(labels)} classes.",
            "Spell it as one line of the bundle's labels.txt does, or rename them with --labels.",
        )
    return next(iter(fitting), None)
