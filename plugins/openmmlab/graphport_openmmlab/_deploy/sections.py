"""The sections of a deploy config that ask for further files: a partition, and samples."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from graphport.plugin import RequestError

Name = Annotated[str, Field(min_length=1)]
#: For each task, the one pair of mmdeploy's marks that can be cut at.
_CUTS = {
    "detection": (("detector_forward:input",), ("yolo_head:input",)),
    "segmentation": (("segmentor_forward:output",), ("decode_head:input",)),
}


class Section(BaseModel):
    """A ``Literal`` holds the only values that can be honoured."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


SectionT = TypeVar("SectionT", bound=Section)


class Cut(Section):
    """The model up to its head's decoding."""

    save_file: str
    start: tuple[str, ...]
    end: tuple[str, ...]
    output_names: tuple[Name, ...] = Field(min_length=1)


class _Partition(Section):
    type: str = ""
    apply_marks: Literal[True]
    partition_cfg: tuple[Cut]


class _Calibration(Section):
    create_calib: bool = False
    calib_file: str = "calib_file.h5"


def take_cut(values: dict[str, Any], task: str) -> Cut | None:
    """A partition counts only with ``apply_marks``, which the 2021 form has at the top."""
    partition = values.pop("partition_config", None) or {}
    old_form = values.pop("apply_marks", False)
    if not old_form and isinstance(partition, dict) and not partition.get("apply_marks"):
        return None
    if not old_form and isinstance(partition, dict) and partition.get("partition_cfg"):
        (cut,) = validate(_Partition, partition, "partition_config").partition_cfg
        if (cut.start, cut.end) == _CUTS.get(task):
            return cut
    known = " and ".join(f"from {start[0]} to {end[0]}" for start, end in _CUTS.values())
    raise RequestError(
        f"The deploy config's partition ({'apply_marks' if old_form else 'partition_config'}) "
        "is not supported.",
        f"These are: {known}. For any network without its decoding, use the main command's "
        "--outputs raw.",
    )


def take_calibration_file(values: dict[str, Any]) -> str | None:
    """The name of the calibration file that the config asks for, in either form."""
    key = "calib_config" if "calib_config" in values else "calib_params"
    section = values.pop(key, None) or {}
    if isinstance(section, dict) and "create_calib" in values:
        section = {**section, "create_calib": values.pop("create_calib")}
    calibration = validate(_Calibration, section, key)
    if not calibration.create_calib:
        return None
    require_plain_name(calibration.calib_file, (".h5", ".hdf5"), f"{key}.calib_file")
    return calibration.calib_file


def require_plain_name(name: str, suffixes: tuple[str, ...], key: str) -> None:
    if not (re.fullmatch(r"\w[\w .+-]*", name) and name.endswith(suffixes)):
        raise RequestError(
            f"{key} cannot be {name!r}.",
            f"Give a plain file name that ends in {suffixes[0]}, "
            "and choose the folder with --work-dir.",
        )


def validate(kind: type[SectionT], values: Mapping[str, Any], section: str) -> SectionT:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        place = first["loc"]
        depth = {"post_processing": 2, "partition_cfg": 3}.get(str(place[0]) if place else "", 1)
        key = ".".join(filter(None, [section, *map(str, place[:depth])]))
        if first["type"] == "extra_forbidden":
            raise RequestError(
                f"The deploy config's {key} is not supported.", "Check its spelling, or remove it."
            ) from error
        problem = "is missing" if first["type"] == "missing" else f"cannot be {first['input']!r}"
        raise RequestError(
            f"The deploy config's {key} {problem}.",
            f"{first['msg'].replace('Input should', 'It should')}.",
        ) from error
