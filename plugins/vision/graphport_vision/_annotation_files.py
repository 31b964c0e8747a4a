"""Reading a JSON file of annotations, and the parts that COCO's kinds share."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from graphport.plugin import RequestError, read_json


class Entry(BaseModel):
    # Ids are text, so that 1 and "1" are one id.
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class CocoImage(Entry):
    id: str
    file_name: str
    height: int | None = None
    width: int | None = None


class Category(Entry):
    id: str
    name: str


Contents = TypeVar("Contents", bound=Entry)


def read_annotations(form: type[Contents], path: Path, kind: str, fix: str) -> Contents:
    try:
        return form.model_validate(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise RequestError(f"{path} is not {kind} ({place}: {first['msg']}).", fix) from error
