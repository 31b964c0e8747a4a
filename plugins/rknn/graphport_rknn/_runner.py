"""Running on a board's NPU, or else in Rockchip's simulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import Artifact, GraphportError, Request, Tensors, scratch_folder
from graphport_rknn._toolkit import built, on_a_board

_Infer = Callable[[Sequence[Any]], Sequence[Any] | None]
#: Only these go from a manifest to the toolkit. Some of its other settings name files.
_SETTINGS = ("target_platform", "optimization_level", "mean_values", "std_values")


def model_file(artifact: Artifact) -> Path:
    return artifact.folder / f"{artifact.model.stem}.rknn"


class RknnRunner:
    def __init__(self, artifact: Artifact, request: Request) -> None:
        self._built = artifact.built
        with ExitStack() as stack:
            self._infer = (_board if on_a_board() else _simulator)(artifact, request, stack)
            self.close = stack.pop_all().close

    def run(self, feeds: Tensors) -> Tensors:
        arrays = [feeds[name] for name in self._built["inputs"]]
        arrays = [np.asarray(each, "f4" if each.dtype == "u1" else None, "C") for each in arrays]
        if "mean_values" in (settings := self._built["settings"]):  # the file takes pixels
            mean, std = (np.array(settings[key], "f4")[..., None, None] for key in _SETTINGS[2:])
            arrays = [arrays[0] * std + mean]
        results, outputs = self._infer(arrays), self._built["outputs"]
        if results is None or len(results) != len(outputs):
            raise GraphportError("RKNN cannot compute the outputs.", "Convert the source again.")
        return {
            name: np.array(result, dtype).reshape(shape)
            for (name, (dtype, shape)), result in zip(outputs.items(), results, strict=True)
        }


def _simulator(artifact: Artifact, request: Request, stack: ExitStack) -> _Infer:
    settings = {k: value for k, value in artifact.built["settings"].items() if k in _SETTINGS}
    folder = stack.enter_context(scratch_folder())
    call = stack.enter_context(built(artifact.model, settings, request))

    def infer(arrays: Sequence[Any]) -> Sequence[Any]:
        np.savez(inputs := folder / "inputs.npz", *arrays)
        call("simulate", inputs=inputs, outputs=folder / "outputs.npz")
        with np.load(folder / "outputs.npz") as file:
            return list(file.values())

    return infer


def _board(artifact: Artifact, request: Request, stack: ExitStack) -> _Infer:
    from rknnlite.api import RKNNLite

    runtime, path = RKNNLite(), model_file(artifact)
    stack.callback(runtime.release)
    if runtime.load_rknn(str(path)) or runtime.init_runtime():
        raise GraphportError(
            f"The NPU cannot load {path.name}.",
            "Check that --rknn-chip named this chip, and that librknnrt is as new as the toolkit.",
        )

    def infer(arrays: Sequence[Any]) -> Any:
        last = [each.transpose(0, 2, 3, 1).copy() if each.ndim == 4 else each for each in arrays]
        return runtime.inference(inputs=last, data_format=["nhwc"] * len(last))

    return infer
