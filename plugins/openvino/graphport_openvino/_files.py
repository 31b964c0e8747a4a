"""The IR's two files, and what the manifest records of them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from graphport.plugin import Artifact, RequestError
from graphport_openvino._device import core_of, import_openvino, reason

_AGAIN = "Copy the bundle again, or convert the source again."


class Built(BaseModel):
    openvino: str
    #: The shapes that the graph takes, with -1 for a dynamic axis. The IR may state narrower ones.
    inputs: dict[str, tuple[int, ...]]
    outputs: tuple[str, ...]


def paths(artifact: Artifact) -> tuple[Path, Path]:
    stem = artifact.model.stem
    return artifact.folder / f"{stem}.xml", artifact.folder / f"{stem}.bin"


def read_ir(artifact: Artifact) -> tuple[Any, Built]:
    xml, weights = paths(artifact)
    try:
        built = Built.model_validate(artifact.built)
    except ValidationError as error:
        raise RequestError(f"The manifest does not describe {xml}.", _AGAIN) from error
    for path in (xml, weights):
        if not path.is_file():
            raise RequestError(f"{path} is missing.", _AGAIN)
    openvino = import_openvino()
    try:
        model = core_of(openvino).read_model(xml, weights)
    except RuntimeError as error:
        cause, fix = f"OpenVINO cannot read {xml} with its weights. {reason(error)}", _AGAIN
        if built.openvino != openvino.__version__:
            fix += f" OpenVINO {built.openvino} wrote it, and this is {openvino.__version__}."
        raise RequestError(cause, fix) from error
    ports, names = [*model.inputs, *model.outputs], [*built.inputs, *built.outputs]
    if len(ports) != len(names) or any(n not in p.names for p, n in zip(ports, names, strict=True)):
        raise RequestError(
            f"{xml} is another model: its tensors are not {', '.join(names)}.", _AGAIN
        )
    return model, built
