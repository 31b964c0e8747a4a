"""From an ONNX file to the model that its checkpoint would give."""

from __future__ import annotations

import json
from pathlib import Path

import onnx

from graphport.graphs import opset_of, read_graph
from graphport.plugin import Model, Request, RequestError, Source, brief, note
from graphport_scrfd._description import SIZE, Normalisation, describe, usual_labels
from graphport_scrfd._files.cut import cut
from graphport_scrfd._files.reference import FileReference
from graphport_scrfd._files.structure import Structure, recognise
from graphport_vision import SizeRule

_UPSTREAMS_OPSET = 11


def load(source: Source, request: Request) -> Model:
    path = Path(source.text)
    original, files = read_graph(path)
    structure = recognise(original)
    normalisation, labels = _conventions(original, structure)
    detector = describe(
        structure.strides,
        structure.anchors,
        labels,
        normalisation,
        keypoints=len(structure.levels[0]) == 3,
        size=structure.size or SIZE,
    )
    if any(step.by_factor for step in structure.enlargements):
        # Doubling a level gives the one before it only where the sides halve evenly.
        detector = detector.model_copy(update={"size_rule": SizeRule(multiple=32)})
    network = cut(original, structure, detector.decoding.maps)
    reference = FileReference(original, network, structure, normalisation)
    opset = opset_of(network)
    return Model(
        name=path.stem,
        task="detection",
        framework="onnx",
        network=network,
        outputs=detector.decoding.maps,
        description=detector.as_json(),
        reference=reference,
        labels=labels,
        files=files,
        checks=(reference.check_dynamic_graph(structure.size),) if structure.size else (),
        # Opset 11 can be raised to whatever the backend prefers. A later one may not come down.
        opset=opset if opset > _UPSTREAMS_OPSET else None,
    )


def _conventions(
    model: onnx.ModelProto, structure: Structure
) -> tuple[Normalisation, tuple[str, ...]]:
    """What no graph shows. A file from ``scrfd2onnx`` states it, and others follow the client."""
    stated = next((entry.value for entry in model.metadata_props if entry.key == "graphport"), None)
    try:
        interface = json.loads(stated) if stated else None
        if interface and interface["task"] == "detection":
            rule, (label,) = interface["description"]["preprocess"], interface["labels"]
            to_rgb = rule["color_order"] == "RGB"
            return Normalisation(mean=rule["mean"], std=rule["std"], to_rgb=to_rgb), (str(label),)
    except (KeyError, TypeError, ValueError) as error:
        raise RequestError(
            f"The description in the file's metadata cannot be read. {brief(error)}",
            "Write the file again, or use --loader onnx.",
        ) from error
    note(
        "The SCRFD file is assumed to use insightface's pre-processing: RGB, (pixel - 127.5) / 128."
    )
    return Normalisation(), usual_labels(structure.strides, structure.anchors)
