"""Running a .tflite file with LiteRT's default settings, which use XNNPACK."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from graphport.plugin import Artifact, GraphportError, Request, Tensors, brief


def model_file(artifact: Artifact) -> Path:
    return artifact.folder / f"{artifact.model.stem}.tflite"


class InterpreterRunner:
    def __init__(self, artifact: Artifact, request: Request) -> None:
        path = model_file(artifact)
        try:
            interpreter = Interpreter(model_content=path.read_bytes(), num_threads=request.threads)
            interpreter.allocate_tensors()
            self._run = interpreter.get_signature_runner()
        except (RuntimeError, ValueError) as error:
            raise GraphportError(
                f"LiteRT cannot load {path.name}. {brief(error)}",
                "Convert the source again. If that fails too, choose another backend.",
            ) from error

    def run(self, feeds: Tensors) -> Tensors:
        return dict(self._run(**{name: np.asarray(a, order="C") for name, a in feeds.items()}))

    def close(self) -> None:
        del self._run
