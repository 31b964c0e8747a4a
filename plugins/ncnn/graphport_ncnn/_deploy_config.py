"""ncnn's part of a deploy config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphport.plugin import note
from graphport_onnx.deploy_config import choice, require_cpu, section


def read_config(sections: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    require_cpu("ncnn", device)
    known = ("type", "precision", "use_vulkan")
    settings = section("ncnn", sections.get("backend_config"), "backend_config", known)
    if settings.get("use_vulkan"):
        note("use_vulkan does not change the files. They are verified on the CPU.")
    precision = choice(settings, "precision", {"FP32": "fp32", "FP16": "fp16", "INT8": "int8"})
    return {"precision": precision, "ncnn_graph_names": True}
