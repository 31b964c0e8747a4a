"""RKNN's part of a deploy config."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, get_args

from graphport.plugin import RequestError, note
from graphport_onnx.deploy_config import choice, require_cpu, section
from graphport_rknn._options import Chip

_section = partial(section, "rknn")


def read_config(sections: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    require_cpu("rknn", device)
    known: tuple[str, ...] = ("type", "common_config", "quantization_config", "input_size_list")
    backend = _section(sections.get("backend_config"), "backend_config", known)
    known = ("target_platform", "optimization_level")
    common = _section(backend.get("common_config"), "backend_config.common_config", known)
    known = ("do_quantization", "dataset", "pre_compile", "rknn_batch_size")
    reduction = _section(backend.get("quantization_config"), "quantization_config", known)
    if (chip := str(common.get("target_platform")).lower()) not in get_args(Chip):
        raise RequestError(
            f"The deploy config's target_platform is {chip!r}, which rknn-toolkit2 does not know.",
            f"Set it to one of: {', '.join(get_args(Chip))}.",
        )
    choice(reduction, "rknn_batch_size", dict.fromkeys((-1, 1, None)))
    if reduction.get("dataset"):
        note("quantization_config.dataset is not read. --images names a folder to calibrate with.")
    int8 = choice(reduction, "do_quantization", {False: False, True: True})
    return {
        "precision": "int8" if int8 else "fp16",
        "rknn_chip": chip,
        "rknn_optimize": common.get("optimization_level"),
        "rknn_pixels": int8,  # as in mmdeploy
        **_size(backend.get("input_size_list")),
    }


def _size(given: object) -> dict[str, Any]:
    match given:
        case None:
            return {}
        case [[*_, int(height), int(width)]]:
            return {"size": (height, width)}
    raise RequestError(
        f"The deploy config's input_size_list cannot be {given!r}.",
        "Give the one input's shape, as in [[3, 224, 224]].",
    )
