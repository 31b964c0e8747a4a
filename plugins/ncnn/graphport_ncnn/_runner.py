"""Running ncnn's files with its default settings, as a user's program does."""

from __future__ import annotations

from pathlib import Path

import ncnn
import numpy as np

from graphport.plugin import Artifact, GraphportError, Request, Tensors

_AGAIN = "Convert the source again."


def files(artifact: Artifact) -> tuple[Path, Path]:
    """The file with the layers, and the file with the weights."""
    stem = artifact.model.stem
    return artifact.folder / f"{stem}.param", artifact.folder / f"{stem}.bin"


class NetRunner:
    """ncnn reports a failure by a status, and raises nothing."""

    def __init__(self, artifact: Artifact, request: Request) -> None:
        self._inputs, self._outputs = artifact.built["inputs"], artifact.built["outputs"]
        self._net = ncnn.Net()
        if request.threads:
            self._net.opt.num_threads = request.threads
        layers, weights = files(artifact)
        for path, load in ((layers, self._net.load_param), (weights, self._net.load_model)):
            if load(str(path)):
                raise GraphportError(f"ncnn cannot load {path.name}.", _AGAIN)

    def run(self, feeds: Tensors) -> Tensors:
        outputs = {}
        with self._net.create_extractor() as extractor:
            for blob in self._inputs:
                array = np.ascontiguousarray(feeds[blob["name"]], np.float32)
                # A copy, since layers work in place.
                mat = ncnn.Mat(array, batch_index=blob["batch_index"]).clone()
                if extractor.input(blob["name"], mat):
                    raise GraphportError(f"The ncnn model has no input {blob['name']}.", _AGAIN)
            for blob in self._outputs:
                status, mat = extractor.extract(blob["name"])
                if status or mat.empty():
                    raise GraphportError(f"ncnn cannot compute its output {blob['name']}.", _AGAIN)
                array = mat.numpy(batch_index=blob["batch_index"])
                if np.squeeze(array).shape != tuple(n for n in blob["shape"] if n != 1):
                    found = f"has the shape {list(array.shape)}, and not {blob['shape']}"
                    raise GraphportError(f"ncnn's output {blob['name']} {found}.", _AGAIN)
                outputs[blob["name"]] = array.reshape(blob["shape"]).astype(blob["dtype"])
        return outputs

    def close(self) -> None:
        self._net.clear()
