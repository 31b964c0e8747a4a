"""Running a .pte program. ExecuTorch's runtime for Python takes PyTorch's tensors."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from graphport.plugin import Artifact, GraphportError, Request, Tensors, brief


def model_file(artifact: Artifact) -> Path:
    return artifact.folder / f"{artifact.model.stem}.pte"


class MethodRunner:
    def __init__(self, artifact: Artifact, request: Request) -> None:
        self._inputs, self._outputs = artifact.built["inputs"], artifact.built["outputs"]
        if request.threads:  # its one pool of threads has no other setting
            portable_lib._unsafe_reset_threadpool(request.threads)
        path = model_file(artifact)
        try:
            self._program = Runtime.get().load_program(path.read_bytes())
            self._method = self._program.load_method("forward")
        except RuntimeError as error:
            raise GraphportError(
                f"ExecuTorch cannot load {path.name}. {brief(error)}",
                "Convert the source again. If that fails too, choose another backend.",
            ) from error

    def run(self, feeds: Tensors) -> Tensors:
        inputs = [torch.from_numpy(np.array(feeds[name], order="C")) for name in self._inputs]
        results = zip(self._outputs, self._method.execute(inputs), strict=True)
        return {name: result.numpy().copy() for name, result in results}

    def close(self) -> None:
        del self._method, self._program
