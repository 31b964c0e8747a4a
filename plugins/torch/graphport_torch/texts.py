"""For models that take texts at run time: writing their text encoder."""

from __future__ import annotations

import inspect
import warnings
from pathlib import Path
from typing import Any

import torch

from graphport.plugin import Conversion, ConvertOptions

__all__ = ["export_text_encoder"]

_HIGHEST_TRACED_OPSET = 17


def export_text_encoder(encoder: torch.nn.Module, path: Path, conversion: Conversion) -> None:
    """Write the file that ``Prompts.encoder`` names, with the conversion's exporter.

    Args:
        encoder: From tokens, int64 [texts, length], to their features.
        path: The ONNX file to write.
        conversion: The one whose bundle gets the file.
    """
    settings: dict[str, Any] = {
        "dynamic_axes": {"tokens": {0: "texts", 1: "length"}, "text_features": {0: "texts"}},
        "opset_version": min(conversion.opset, _HIGHEST_TRACED_OPSET),
    }
    if conversion.request.read(ConvertOptions).exporter == "dynamo":
        shapes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
        settings = {
            "dynamo": True,
            "dynamic_shapes": shapes,
            "external_data": False,
            "verbose": False,
        }
    elif "dynamo" in inspect.signature(torch.onnx.export).parameters:
        settings["dynamo"] = False
    tokens = torch.arange(10).reshape(2, 5)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of what tracing might miss; verification finds out
        torch.onnx.export(
            encoder,
            (tokens,),
            str(path),
            input_names=["tokens"],
            output_names=["text_features"],
            **settings,
        )
