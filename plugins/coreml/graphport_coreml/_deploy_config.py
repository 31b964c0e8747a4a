"""Core ML's part of a deploy config."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from graphport.plugin import RequestError
from graphport_onnx.deploy_config import choice, require_cpu, section

_section = partial(section, "coreml")
_SETTINGS = ("compute_precision", "minimum_deployment_target", "skip_model_load")
_SHAPES = ("min_shape", "default_shape", "max_shape")


def read_config(sections: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    require_cpu("coreml", device)
    known = ("type", "convert_to", "common_config", "model_inputs")
    backend = _section(sections.get("backend_config"), "backend_config", known)
    choice(backend, "convert_to", {"mlprogram": None})
    files = backend.get("model_inputs") or [{}]
    if not isinstance(files, list | tuple) or len(files) > 1:
        cause = "backend_config.model_inputs should be a list of one entry."
        raise RequestError(cause, "Keep the entry of the model that is to be converted.")
    settings = {
        **_section(backend.get("common_config"), "backend_config.common_config", _SETTINGS),
        **_section(files[0], "backend_config.model_inputs[0]", (*_SETTINGS, "input_shapes")),
    }
    targets = {None: None} | {name: name for name in ("iOS16", "iOS17", "iOS18")}
    return {
        "precision": choice(settings, "compute_precision", {"FLOAT32": "fp32", "FLOAT16": "fp16"}),
        "coreml_target": choice(settings, "minimum_deployment_target", targets),
        **(_shapes(settings["input_shapes"]) if settings.get("input_shapes") else {}),
    }


def _shapes(given: object) -> dict[str, Any]:
    entries = list(given.values()) if isinstance(given, Mapping) else []
    shapes = _section(entries[0], "input_shapes", _SHAPES) if len(entries) == 1 else {}
    match [shapes.get(key, shapes.get("default_shape")) for key in _SHAPES]:
        case [[int(low), *least], [_, *usual], [int(high), *most]] if least == usual == most:
            return {"batch": low if low == high else f"{low}..{high}", "size": tuple(usual[1:])}
    raise RequestError(
        f"The deploy config's input_shapes cannot be {given!r}.",
        "Give the one input's min_shape, default_shape and max_shape. Only their batch may differ.",
    )
