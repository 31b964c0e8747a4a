"""OpenVINO's part of a deploy config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from graphport.plugin import RequestError
from graphport_onnx.deploy_config import section

_section = partial(section, "openvino")
#: The Model Optimizer's arguments that choose a precision, with their values in lower case.
_PRECISIONS = {
    "--compress_to_fp16": {"true": "fp16", "false": "fp32"},
    "--data_type": {"fp16": "fp16", "half": "fp16", "fp32": "fp32", "float": "fp32"},
}


def read_config(sections: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    known = ("type", "model_inputs", "mo_options")
    settings = _section(sections.get("backend_config"), "backend_config", known)
    options: dict[str, Any] = {"precision": _precision(settings.get("mo_options"))}
    if settings.get("model_inputs"):
        options["openvino_input_shape"] = (_opt_shape(settings["model_inputs"]),)
    if device is not None:
        if not re.fullmatch(r"cpu|gpu([.:][0-9]+)?", device.lower()):
            raise RequestError(f"OpenVINO cannot use --device {device}.", "Give cpu, gpu or gpu:N.")
        options["openvino_device"] = device.upper().replace(":", ".")
    return options


def _opt_shape(files: object) -> str:
    if not isinstance(files, list | tuple) or len(files) > 1:
        raise RequestError(
            "backend_config.model_inputs should be a list of one entry.",
            "Keep the entry of the ONNX file that is to be converted.",
        )
    given = _section(files[0], "backend_config.model_inputs[0]", ("opt_shapes",)).get("opt_shapes")
    # As in mmdeploy, the one shape is the one input's, whatever name it stands under.
    match list(given.values()) if isinstance(given, Mapping) else given:
        case [[*shape]] if shape and all(type(n) is int and (n > 0 or n == -1) for n in shape):
            return "x".join(map(str, shape))
    raise RequestError(
        f"The deploy config's opt_shapes cannot be {given!r}.",
        "Give the input's shape, as in dict(input=[1, 3, 640, 640]).",
    )


def _precision(mo_options: object) -> str:
    name = "backend_config.mo_options"
    options = _section(mo_options, name, ("args", "flags"))
    args, flags = options.get("args") or {}, options.get("flags") or []
    if not (isinstance(args, Mapping) and isinstance(flags, list | tuple)):
        raise RequestError(
            f"The deploy config's {name} cannot be {mo_options!r}.",
            "Give args as a dict, and flags as a list.",
        )
    given = [*args.items(), *(re.split("[= ]", f"{flag}=true")[:2] for flag in flags)]
    if listed := ", ".join(f"{key} in {name}" for key, _ in given if key not in _PRECISIONS):
        usable = " and ".join(_PRECISIONS)
        raise RequestError(
            f"The openvino backend has no use for {listed} in a deploy config.",
            f"Remove it. The IR is the verified ONNX graph, so only {usable} apply.",
        )
    asked = {_PRECISIONS[key].get(str(value).lower(), "") for key, value in given} or {"fp32"}
    if asked not in ({"fp32"}, {"fp16"}):
        listed = " ".join(f"{key}={value}" for key, value in given)
        raise RequestError(f"{name} cannot hold {listed}.", "Ask for either FP32 or FP16.")
    return asked.pop()
