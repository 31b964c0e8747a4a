"""YOLO's data.yaml. Its ``download`` script is never read."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from graphport.plugin import RequestError, read_text


def is_yolo_data(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


class YoloData(BaseModel):
    model_config = ConfigDict(defer_build=True)

    names: list[str] = []
    path: str = ""
    val: str | list[str] = ""
    kpt_shape: list[int] = []

    @field_validator("names", mode="before")
    @classmethod
    def _in_order(cls, names: Any) -> Any:
        return [names.get(str(n)) for n in range(len(names))] if isinstance(names, dict) else names

    @classmethod
    def read(cls, path: Path) -> YoloData:
        import yaml

        fix = "It needs names, a list of the classes or a table from 0 up, and val, a folder."
        try:  # this loader keeps all values as text, also a class that is named no
            return cls.model_validate(yaml.load(read_text(path), yaml.BaseLoader))
        except (yaml.YAMLError, RecursionError) as error:
            raise RequestError(
                f"{path} is not YAML: {' '.join(str(error).split())}.", fix
            ) from error
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"])) or "the top level"
            raise RequestError(f"{path} is not YOLO's data.yaml (see {place}).", fix) from error

    @classmethod
    def found_in(cls, folder: Path) -> YoloData | None:
        """Its data.yaml, or else the only YAML file there that names classes."""
        if (usual := folder / "data.yaml").is_file():
            return cls.read(usual)
        found = []
        for path in filter(is_yolo_data, folder.glob("*.y*ml")):
            with suppress(RequestError):  # it is some other program's
                found.append(cls.read(path))
        named = [each for each in found if each.names]
        return named[0] if len(named) == 1 else None

    @classmethod
    def validation_images(cls, path: Path) -> Path:
        """Data sets get moved, and Roboflow's paths start a folder too high."""
        data = cls.read(path)
        named = [data.val] if isinstance(data.val, str) else data.val
        if len(named) == 1 and (val := named[0].replace("\\", "/")):
            bases = path.parent / data.path.replace("\\", "/"), path.parent
            for folder in (*(base / val for base in bases), path.parent / val.removeprefix("../")):
                if folder.is_dir():
                    return folder
        raise RequestError(
            f"The val of {path} names no one folder here.", "Give it as --images DIR."
        )

    @staticmethod
    def labels_of(images: Path) -> Path:
        """The last part of the path that is images becomes labels. Else they lie together."""
        parts = images.absolute().parts
        places = [n for n, part in enumerate(parts) if part == "images"][-1:]
        others = (Path(*parts[:n], "labels", *parts[n + 1 :]) for n in places)
        return next((folder for folder in others if folder.is_dir()), images)
