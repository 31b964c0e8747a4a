"""Prediction with the uncut file, whose outputs are read as the insightface client reads them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from graphport.plugin import (
    Check,
    GraphportError,
    RequestError,
    Runner,
    Tensors,
    brief,
    note,
    open_graph,
    scratch_folder,
)
from graphport_scrfd._client import prepare, select
from graphport_scrfd._description import Normalisation
from graphport_scrfd._files.cut import INPUT
from graphport_scrfd._files.structure import WIDTHS, Structure
from graphport_vision import Canvas, DetectorTrace

Array = NDArray[Any]
#: For each level: the map of class logits, and the rows of scores, boxes and any keypoints.
Levels = list[tuple[Array, list[Array]]]
_TOLERANCE = 1e-4
_AS_IT_IS = "Use --loader onnx, which takes the file as it is."


class FileReference:
    """Runs the file. If it takes one size only, its dynamic copy is run at all other sizes."""

    def __init__(
        self,
        original: onnx.ModelProto,
        dynamic: onnx.ModelProto,
        structure: Structure,
        normalisation: Normalisation,
    ) -> None:
        self._graphs = original, dynamic
        self._structure = structure
        self._normalisation = normalisation
        self._names = [value.name for value in dynamic.graph.output]
        self._noted = False

    def __call__(self, image: NDArray[np.uint8], canvas: Canvas) -> DetectorTrace:
        tensor, scale = prepare(image, canvas.size, self._normalisation)
        fixed = self._structure.size
        if fixed in (None, canvas.size):
            levels = self._run_original(tensor)
        else:
            levels = self._run_dynamic(tensor)
            if fixed and not self._noted:
                self._noted = True
                note(
                    f"The file itself runs at {fixed[0]}x{fixed[1]} only. At other sizes the "
                    "checks compare with a copy of it whose size is dynamic."
                )
        decoded = self._decode(levels)
        return DetectorTrace(
            input=tensor,
            maps=dict(zip(self._names, _maps(levels), strict=True)),
            decoded={name: each[None] for name, each in decoded.items()},
            select=partial(select, decoded, scale),
        )

    def check_dynamic_graph(self, size: tuple[int, int]) -> Check:
        """Compare the dynamic copy with the file at that one size, whichever sizes are asked."""
        patches = np.random.default_rng(0).uniform(
            -1, 1, (1, 3, size[0] // 8 + 1, size[1] // 8 + 1)
        )
        tensor = patches.repeat(8, 2).repeat(8, 3)[..., : size[0], : size[1]].astype(np.float32)
        wanted, found = (_maps(run(tensor)) for run in (self._run_original, self._run_dynamic))
        gaps = [
            np.abs(a - b).max() / (np.abs(a).max() + 1e-6) if a.shape == b.shape else np.inf
            for a, b in zip(wanted, found, strict=True)
        ]
        where = f"at {size[0]}x{size[1]}, the file's only size"
        if not np.max(gaps) <= _TOLERANCE:
            raise RequestError(
                f"The file looks like SCRFD, but its dynamic copy gives other values {where}.",
                _AS_IT_IS,
            )
        detail = (
            f"the dynamic copy matches the file {where}, within {_TOLERANCE:.0e} of each "
            "output's largest absolute value"
        )
        return Check(name="source", status="passed", detail=detail)

    @cached_property
    def _original(self) -> Runner:
        """The same nodes and outputs. The logits are added, as a sigmoid cannot be undone."""
        model = onnx.ModelProto()
        model.CopyFrom(self._graphs[0])
        names = [value.name for value in model.graph.output]
        names += [level[0].conv.output[0] for level in self._structure.levels]
        model.graph.ClearField("value_info")
        model.graph.ClearField("output")  # det_500m.onnx declares the lengths at 640x640
        model.graph.output.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names
        )
        return _open(model)

    @cached_property
    def _dynamic(self) -> Runner:
        return _open(self._graphs[1])

    def _run_original(self, tensor: Array) -> Levels:
        outputs = _run(self._original, {self._structure.input: tensor})
        levels = []
        for branches in self._structure.levels:
            logits = outputs[branches[0].conv.output[0]]
            rows = [outputs[branch.output] for branch in branches]
            rows = [each[0] if each.ndim == 3 else each for each in rows]
            if any(a.shape != (logits.size, w) for a, w in zip(rows, WIDTHS, strict=False)):
                raise RequestError(
                    "The file looks like SCRFD, but its outputs have no row for each anchor.",
                    _AS_IT_IS,
                )
            levels.append((logits, rows))
        return levels

    def _run_dynamic(self, tensor: Array) -> Levels:
        outputs = _run(self._dynamic, {INPUT: tensor})
        maps = iter(outputs[name] for name in self._names)
        levels = []
        for branches in self._structure.levels:
            level = [next(maps) for _ in branches]
            logits, *others = (
                each[0].transpose(1, 2, 0).reshape(-1, width)
                for each, width in zip(level, WIDTHS, strict=False)
            )
            levels.append((level[0], [np.exp(-np.logaddexp(0, -logits)), *others]))
        return levels

    def _decode(self, levels: Levels) -> dict[str, Array]:
        parts: dict[str, list[Array]] = {}
        for stride, (logits, rows) in zip(self._structure.strides, levels, strict=True):
            scores, sides, *offsets = rows
            cells = np.arange(len(scores)) // self._structure.anchors
            y, x = np.divmod(cells, logits.shape[3])
            points = np.stack([x, y], 1).astype(np.float32) * stride
            sides = sides * stride
            found = {
                "boxes": np.hstack([points - sides[:, :2], points + sides[:, 2:]]),
                "scores": scores,
            }
            if offsets:
                found["keypoints"] = (
                    points[:, None] + offsets[0].reshape(len(cells), -1, 2) * stride
                )
            for name, values in found.items():
                parts.setdefault(name, []).append(values)
        return {name: np.concatenate(each) for name, each in parts.items()}


def _maps(levels: Levels) -> Sequence[Array]:
    maps = []
    for logits, rows in levels:
        grids = (each.reshape(1, *logits.shape[2:], -1) for each in rows[1:])
        maps += [logits, *(grid.transpose(0, 3, 1, 2) for grid in grids)]
    return maps


def _open(model: onnx.ModelProto) -> Runner:
    with scratch_folder() as folder:
        path = folder / "source.onnx"
        path.write_bytes(model.SerializeToString())
        return open_graph(path)


def _run(runner: Runner, feeds: Tensors) -> Tensors:
    try:
        return {name: array.copy() for name, array in runner.run(feeds).items()}
    except GraphportError:
        raise
    except Exception as error:
        height, width = next(iter(feeds.values())).shape[2:]
        raise RequestError(
            f"The file does not run at {height}x{width}. {brief(error)}",
            "Give the --size that it was exported at.",
        ) from error
