"""Running an ML package with Core ML's defaults, which let it choose among CPU, GPU and NPU."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from graphport.plugin import Artifact, GraphportError, Request, TensorMap, Tensors, brief
from graphport_coreml._library import import_tools


def package(artifact: Artifact) -> Path:
    return artifact.folder / f"{artifact.model.stem}.mlpackage"


def map_tensors(artifact: Artifact) -> list[TensorMap]:
    return [TensorMap(name=name, backend_name=own) for name, own in artifact.built["names"].items()]


class PackageRunner:
    def __init__(self, artifact: Artifact, request: Request) -> None:
        self._inputs, self._outputs = artifact.built["inputs"], artifact.built["outputs"]
        self._model = import_tools().models.MLModel(str(package(artifact)))

    def run(self, feeds: Tensors) -> Tensors:
        given = {name: np.asarray(feeds[name], dtype, "C") for name, dtype in self._inputs.items()}
        try:
            results = self._model.predict(given)
        except Exception as error:  # it raises no narrower kind, even for a failed load
            raise GraphportError(
                f"Core ML cannot run the model. {brief(error)}",
                "Check that this macOS is as new as --coreml-target.",
            ) from error
        return {name: np.array(results[name], dtype) for name, dtype in self._outputs.items()}

    def close(self) -> None:
        del self._model
