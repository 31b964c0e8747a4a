"""Running a compiled context: on the NPU, or in Qualcomm's emulator of it."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from graphport.plugin import Artifact, GraphportError, Request, Tensors, brief
from graphport_qnn._library import open_session


def model_file(artifact: Artifact) -> Path:
    return artifact.folder / f"{artifact.model.stem}.qnn.onnx"


class ContextRunner:
    def __init__(self, artifact: Artifact, request: Request) -> None:
        path = model_file(artifact)
        try:
            self._session = open_session(path, request, {"session.disable_cpu_ep_fallback": "1"})
        except Exception as error:  # its errors have no common base
            raise GraphportError(
                f"QNN cannot load {path.name}. {brief(error)}",
                "Convert the bundle again, with the --qnn-soc of this device.",
            ) from error

    def run(self, feeds: Tensors) -> Tensors:
        names = [output.name for output in self._session.get_outputs()]
        given = {n: np.asarray(a, "f4" if a.dtype == "u1" else None, "C") for n, a in feeds.items()}
        return dict(zip(names, self._session.run(names, given), strict=True))

    def close(self) -> None:
        del self._session
