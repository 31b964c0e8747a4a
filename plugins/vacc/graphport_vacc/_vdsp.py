"""mmdeploy's description of the pre-processing that the card does."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from graphport.plugin import note

FILE = "vdsp_param_info.json"


def write_vdsp(folder: Path, parameters: Mapping[str, float], graph: onnx.ModelProto) -> None:
    (folder / FILE).write_text(json.dumps(parameters, indent=2) + "\n", encoding="utf-8")
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    rule = json.loads(metadata["graphport"])["description"].get("preprocess")
    for kind in ("mean", "std") if rule else ():
        stored = [parameters.get(f"{kind}{colour}") for colour in rule["color_order"].lower()]
        bits = [value for value in stored if isinstance(value, int) and 0 <= value < 1 << 16]
        if len(bits) < len(stored):
            continue
        values = np.array(bits, np.uint16).view(np.float16).astype(float)  # they are bit patterns
        if not np.allclose(values, rule[kind], rtol=2e-3):
            note(
                f"vdsp_params_info has the {kind} {values.round(1).tolist()}, and the model's is "
                f"{rule[kind]} ({rule['color_order']}). A card that pre-processes by {FILE} "
                "would feed it wrong values."
            )
