"""TensorRT's part of a deploy config, in the 1.x form and in both of 2021."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from graphport.plugin import RequestError, note
from graphport_tensorrt._options import Bounds, NameOptions, shape_text

#: Each form's section, and in it the keys of the shared settings and of those for each file.
SECTIONS = {
    "backend_config": ("common_config", "model_inputs"),
    "tensorrt_params": ("shared_params", "model_params"),
    "tensorrt_param": None,
}
_SHAPE_KEYS = ("min_shape", "opt_shape", "max_shape")


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


class _Int8(_Section):
    calib_file: Path | None = None
    model_type: str = Field("end2end", pattern="^end2end$")
    algorithm: Any = None


class _Settings(_Section):
    fp16_mode: StrictBool = False
    int8_mode: StrictBool = False
    max_workspace_size: StrictInt = Field(0, ge=0)
    int8_param: _Int8 = _Int8()
    input_shapes: dict[str, Any] | list[Any] | None = None
    opt_shape_dict: dict[str, Any] | None = None
    log_level: Any = None
    save_file: str | None = None


def read_for_deploy(sections: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    """With the engine's name, which ``onnx2tensorrt`` has from its command line instead."""
    # The first script had one name, whatever its config said.
    name = "onnx2tensorrt.engine" if "tensorrt_param" in sections else _settings(sections).save_file
    try:
        NameOptions(engine_name=name)
    except ValidationError as error:
        raise RequestError(
            f"The TensorRT settings' save_file cannot be {name!r}.",
            "Give a plain file name that ends in .engine, .plan or .trt.",
        ) from error
    return read_config(sections, device) | ({"engine_name": name} if name else {})


def read_config(
    sections: Mapping[str, Any], device: str | None, input_names: Sequence[str] = ("input",)
) -> dict[str, Any]:
    """Turn the config into options. ``input_names`` serve where it lists unnamed shapes."""
    efficient_nms = bool(sections.get("use_efficientnms"))  # mmyolo's
    settings = _settings(sections)
    options: dict[str, Any] = {
        "precision": "int8" if settings.int8_mode else "fp16" if settings.fp16_mode else "fp32",
        "workspace": f"{settings.max_workspace_size}B" if settings.max_workspace_size else None,
        "device_id": _device(device),
        "efficient_nms": efficient_nms or None,
    }
    if settings.int8_mode:
        options["calibration"] = settings.int8_param.calib_file
        if settings.fp16_mode:
            note("fp16_mode changes nothing beside int8_mode: the graph states each layer's type.")
        if settings.int8_param.algorithm is not None:
            note("int8_param.algorithm changes nothing: graphport chooses the INT8 ranges.")

    shapes = settings.input_shapes or settings.opt_shape_dict or {}
    if isinstance(shapes, list):
        if len(shapes) != len(input_names):
            raise RequestError(
                f"input_shapes lists {len(shapes)} inputs, for {', '.join(input_names)}.",
                "Give it as a dict, by the inputs' names.",
            )
        shapes = dict(zip(input_names, shapes, strict=True))
    profile = [_bounds(name, entry) for name, entry in shapes.items()]
    options["profile"] = tuple(map(str, profile))
    # As the size and the batch too, so that verification stays within the engine's range.
    for each in profile:
        if len(each.low) == 4 and each.low[1] == each.high[1] in (1, 3, 4):
            options["size"] = f"{shape_text(each.low[2:])}..{shape_text(each.high[2:])}"
            options["batch"] = f"{each.low[0]}..{each.high[0]}"
            break
    return {name: value for name, value in options.items() if value is not None}


def _refuse_unknown(keys: Sequence[str]) -> None:
    if keys:
        raise RequestError(
            f"The tensorrt backend has no use for {', '.join(keys)} in a deploy config.",
            "Check its spelling, or remove it.",
        )


def _settings(config: Mapping[str, Any]) -> _Settings:
    sections = {key: config[key] for key in SECTIONS if key in config}
    if len(sections) != 1:
        raise RequestError(
            f"A deploy config for TensorRT has one of {', '.join(SECTIONS)}; "
            f"this has {' and '.join(sections) or 'none'}.",
            "Give a config for TensorRT, in one form.",
        )
    ((key, section),) = sections.items()
    values = _dict(section, key)
    if (kind := values.pop("type", "tensorrt")) != "tensorrt":
        raise RequestError(f"The deploy config is for {kind}.", "Give a config for tensorrt.")
    if parts := SECTIONS[key]:
        shared, files = values.pop(parts[0], None) or {}, values.pop(parts[1], None) or [{}]
        _refuse_unknown([f"{key}.{name}" for name in values])
        if not isinstance(files, list | tuple) or len(files) > 1:
            raise RequestError(
                f"{key}.{parts[1]} should be a list of one entry. Split models are not supported.",
                "Keep the entry of the ONNX file that is to be built.",
            )
        values = _dict(shared, f"{key}.{parts[0]}") | _dict(files[0], f"{key}.{parts[1]}[0]")
    try:
        return _Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"][: 1 + (first["loc"][0] == "int8_param")]))
        _refuse_unknown([name] * (first["type"] == "extra_forbidden"))
        raise RequestError(
            f"The deploy config's {name} cannot be {first['input']!r}.",
            f"{first['msg'].replace('Input should', 'It should')}.",
        ) from error


def _dict(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError(f"The deploy config's {key} is not a dict.", "Write it as dict(...).")
    return dict(value)


def _bounds(name: str, entry: Any) -> Bounds:
    if isinstance(entry, Mapping):
        _refuse_unknown([f"{name}.{key}" for key in entry if key not in _SHAPE_KEYS])
    try:
        given = [entry[key] for key in _SHAPE_KEYS] if isinstance(entry, Mapping) else entry
        low, opt, high = shapes = [tuple(shape) for shape in given]
        if not all(type(length) is int and length > 0 for shape in shapes for length in shape):
            raise ValueError("a length is a whole number from 1 up")
        return Bounds.parse(str(Bounds(name, low, opt, high)))
    except (KeyError, TypeError, ValueError) as error:
        reason = f"{error}" if isinstance(error, ValueError) else "a shape is missing"
        raise RequestError(
            f"The deploy config's shapes for {name!r} cannot be {entry}: {reason}.",
            f"Give {', '.join(_SHAPE_KEYS)} as three lists that rise, or stay, along each axis.",
        ) from error


def _device(device: str | None) -> int | None:
    cuda = re.fullmatch(r"cuda(?::([0-9]+))?", device or "cuda")
    if not cuda:
        raise RequestError(f"TensorRT cannot use --device {device}.", "Give cuda or cuda:N.")
    return int(cuda[1]) if cuda[1] else None
