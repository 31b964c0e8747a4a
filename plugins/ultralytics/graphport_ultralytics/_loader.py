"""From a checkpoint to a model, with the settings of ultralytics' ``predict``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ultralytics.nn.modules import Classify, Detect, RTDETRDecoder

from graphport.plugin import Check, GraphportError, Model, Request, RequestError, Source, brief
from graphport_ultralytics import _classifiers, _rtdetr, _yolo, _yolov5
from graphport_ultralytics._checkpoint import Checkpoint, read
from graphport_ultralytics._options import UltralyticsOptions
from graphport_ultralytics._prompts import set_prompts


def load(source: Source, request: Request) -> Model:
    checkpoint = read(Path(source.text))
    layers, tensors = list(checkpoint.network.modules()), checkpoint.network.state_dict()
    rebuilt = f"{len(layers)} layers rebuilt as they were saved, with {len(tensors)} tensors"
    try:
        parts = _describe(checkpoint, request)
    except (GraphportError, MemoryError):
        raise
    except Exception as error:  # the layers get whatever the file holds
        raise RequestError(
            f"ultralytics cannot run the network of {checkpoint.path}. {brief(error)}",
            "Install the release of ultralytics that trained it, or export it to ONNX there.",
        ) from error
    return Model(
        name=checkpoint.path.stem,
        framework="torch",
        files=(checkpoint.path,),
        checks=(Check(name="weights", status="passed", detail=rebuilt),),
        **parts,
    )


def _describe(checkpoint: Checkpoint, request: Request) -> dict[str, Any]:
    head, name = checkpoint.head, checkpoint.path.name
    if request.read(UltralyticsOptions).nms_free:
        if getattr(head, "one2one_cv2", None) is None:
            raise RequestError(
                f"--nms-free does not apply: {name} has no one-to-one head.", "Leave it out."
            )
        head.end2end = True
    elif isinstance(head, Detect):
        head.end2end = False
    prompts = set_prompts(checkpoint, request)
    checkpoint.network.fuse(verbose=False)
    if isinstance(head, Detect):
        return _yolo.describe(checkpoint, request, prompts)
    if isinstance(head, RTDETRDecoder):
        return _rtdetr.describe(checkpoint, request)
    if isinstance(head, Classify):
        return _classifiers.describe(checkpoint)
    if isinstance(head, _yolov5.AnchorHead):
        return _yolov5.describe(checkpoint)
    raise RequestError(
        f"{name} has the head {type(head).__name__}, which graphport does not convert.",
        "Export it to ONNX with ultralytics, and convert that file with --loader onnx.",
    )
