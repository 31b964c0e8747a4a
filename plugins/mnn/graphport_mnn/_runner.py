"""Running an MNN file with MNN's default settings, as a user's program does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import MNN
import numpy as np

from graphport.plugin import Artifact, GraphportError, Request, Tensors

#: By numpy's kind. MNN has no types of 64 bits, and holds truth values as integers.
_TYPES = {
    "f": (MNN.expr.float, np.float32),
    "i": (MNN.expr.int, np.int32),
    "b": (MNN.expr.int, np.int32),
    "u": (MNN.expr.uint8, np.uint8),
}
_ELSEWHERE = "Convert the source again. If that fails too, choose another backend."


def model_file(artifact: Artifact) -> Path:
    return artifact.folder / f"{artifact.model.stem}.mnn"


class ModuleRunner:
    """MNN reports a failure by giving no outputs."""

    def __init__(self, artifact: Artifact, request: Request) -> None:
        self._inputs, self._outputs = artifact.built["inputs"], artifact.built["outputs"]
        settings = {"backend": "CPU", "numThread": request.threads or 1}
        self._runtime = MNN.nn.create_runtime_manager((settings,))
        path = model_file(artifact)
        try:
            self._module = MNN.nn.load_module_from_file(
                str(path), list(self._inputs), list(self._outputs), runtime_manager=self._runtime
            )
        except (RuntimeError, SystemError, TypeError) as error:
            raise GraphportError(f"MNN cannot load {path.name}.", _ELSEWHERE) from error

    def run(self, feeds: Tensors) -> Tensors:
        results = self._module.forward([_variable(feeds[name]) for name in self._inputs])
        if len(results) != len(self._outputs):
            raise GraphportError("MNN cannot compute the model's outputs.", _ELSEWHERE)
        pairs = zip(self._outputs.items(), results, strict=True)
        return {name: _array(result, dtype) for (name, dtype), result in pairs}

    def close(self) -> None:
        self._module = self._runtime = None


def _variable(array: Any) -> Any:
    theirs, ours = _TYPES[array.dtype.kind]
    return MNN.expr.const(np.asarray(array, ours, "C"), array.shape, MNN.expr.NCHW, theirs)


def _array(variable: Any, dtype: str) -> Any:
    """A copy. MNN packs channels in fours, and uses its buffers again."""
    plain = MNN.expr.convert(variable, MNN.expr.NCHW)
    return np.array(plain.read(), dtype) if plain.size else np.zeros(plain.shape, dtype)
