"""ONNX Runtime's part of a deploy config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from graphport.plugin import RequestError


def read_config(sections: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    settings = dict(sections.get("backend_config", {}))
    settings.pop("type", None)
    precision = str(settings.pop("precision", "fp32")).lower()
    # It tunes the cast to FP16, and the precision is the better reason to give for a refusal.
    if precision != "fp32" or not settings.get("common_config"):
        settings.pop("common_config", None)
    unknown = [f"backend_config.{key}" for key in settings]
    unknown += [key for key in sections if key != "backend_config"]
    if unknown:
        raise RequestError(
            f"The onnxruntime backend has no use for {', '.join(unknown)} in a deploy config.",
            "Remove that from the config.",
        )
    return {"precision": precision, **_provider(device or "cpu")}


def _provider(device: str) -> dict[str, Any]:
    if device == "cpu":
        return {}
    if cuda := re.fullmatch(r"cuda(?::([0-9]+))?", device):
        return {"provider": "cuda", "provider_option": f"device_id={cuda[1] or 0}"}
    raise RequestError(f"--device cannot be {device!r}.", "Give cpu, cuda or cuda:N.")
