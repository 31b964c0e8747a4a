"""An ONNX file with one input for images, behind the input that every image task has."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter

from graphport.graphs import GraphEditor, input_specs, opset_of
from graphport.plugin import (
    Extent,
    Model,
    RequestError,
    Tensors,
    TensorSpec,
    brief,
    note,
    open_graph,
    scratch_folder,
)
from graphport_layouts._facts import AS_IT_IS
from graphport_onnx import image_axes

INPUT = "images"
#: The first in which the steps after the network can be written.
_LOWEST_OPSET = 11


class ImageFile:
    """``model`` is what the loader of plain ONNX files has made of it."""

    def __init__(self, model: Model, path: Path) -> None:
        self.model, self.path = model, path
        if model.reference is None:
            raise RequestError(f"{path} cannot be run here: {model.checks[0].detail}.", AS_IT_IS)
        inputs = input_specs(model.network)
        axes = image_axes(inputs[0]) if len(inputs) == 1 else None
        if axes is None:
            raise RequestError(
                f"{path} takes {', '.join(map(str, inputs))}, and not one batch of images.",
                AS_IT_IS,
            )
        self._input, self._channels_last = inputs[0], axes == (1, 2)
        shape = self._input.shape
        self.grey = shape[3 if self._channels_last else 1] == 1
        #: Lengths, or the names of dynamic axes.
        self.sides = shape[axes[0]], shape[axes[1]]

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        height, width = self.sides
        return (height, width) if isinstance(height, int) and isinstance(width, int) else None

    def run(self, images: Any) -> Tensors:
        """The unchanged file's outputs, in float32 and int64, for images [B, C, H, W]."""
        outputs = self.model.reference.run(self._feeds(images))
        return {
            name: each[: len(images)].astype(np.float32 if each.dtype.kind == "f" else np.int64)
            for name, each in outputs.items()
        }

    def _feeds(self, images: Any) -> Tensors:
        batch = self._input.shape[0]
        if isinstance(batch, int) and len(images) == 1:
            images = images.repeat(batch, 0)
        arranged = images.transpose(0, 2, 3, 1) if self._channels_last else images
        return {self._input.name: np.ascontiguousarray(arranged, self._input.dtype)}

    def batch(self, images: Any, largest: int | None, asked: Extent | None) -> Extent:
        if isinstance(batch := self._input.shape[0], int):
            return Extent(batch, batch)
        if largest:
            cause = f"The NMS in {self.path} works only up to a batch of {largest}."
            if asked and not (asked.high and asked.high <= largest):
                raise RequestError(cause, "Leave --batch out, or convert the checkpoint instead.")
            note(f"{cause} The batch is limited to that.")
            return Extent(1, largest)
        try:
            self.run(images.repeat(2, 0))
        except Exception:
            note(
                "The file declares a dynamic batch, but fails on a batch of two. It is fixed at 1."
            )
            return Extent(1, 1)
        return Extent(1, None)

    def inner(self, names: list[str], images: Any) -> Tensors:
        """Tensors from inside the graph."""
        graph = onnx.ModelProto()
        graph.CopyFrom(self.model.network)
        graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        with scratch_folder() as folder:
            onnx.save(graph, folder / "inner.onnx")
            return open_graph(folder / "inner.onnx").run(self._feeds(images))

    def _editable(self) -> onnx.ModelProto:
        graph = onnx.ModelProto()
        graph.CopyFrom(self.model.network)
        (own,) = (value for value in graph.graph.input if value.name == self._input.name)
        graph.graph.ClearField("input")  # old files list their weights there
        graph.graph.input.append(own)
        graph.ir_version = max(graph.ir_version, 4)
        graph.ClearField("metadata_props")  # it would describe other outputs
        if opset_of(graph) >= _LOWEST_OPSET:
            return graph
        try:
            converted: onnx.ModelProto = version_converter.convert_version(graph, _LOWEST_OPSET)
        except Exception as error:
            raise RequestError(
                f"{self.path} cannot be converted from opset {opset_of(graph)} to {_LOWEST_OPSET}. "
                f"{brief(error)}",
                f"Export it again with a later opset. {AS_IT_IS}",
            ) from error
        return converted

    def rewired(
        self,
        attach: Callable[[GraphEditor, Mapping[str, ir.Value], ir.Value], Mapping[str, ir.Value]],
        example: Tensors,
    ) -> onnx.ModelProto:
        """The graph with other outputs, of which ``example`` shows the ranks and types.

        ``attach`` makes them of the file's own outputs and the images.
        """
        graph = self._editable()
        editor = GraphEditor(graph, "layout")
        # A task's steps use plain names such as "boxes", and the file may have them too.
        for name in (each for node in graph.graph.node for each in node.output):
            if name.isidentifier() and name not in self.model.outputs:
                editor[name].name = f"source/{name}"
        outputs = {name: editor[name] for name in self.model.outputs}
        for name, value in outputs.items():
            value.name = f"source/{name}"
            outputs[name] = editor.cast(value, "float32")
        batch = self._input.shape[0] if isinstance(self._input.shape[0], int) else "batch"
        sides = (
            n if isinstance(n, int) else a
            for n, a in zip(self.sides, ("height", "width"), strict=True)
        )
        spec = TensorSpec(name=INPUT, dtype="float32", shape=(batch, 1 if self.grey else 3, *sides))
        editor.replace_input(self._input.name, spec, lambda images: self._arranged(editor, images))
        made = attach(editor, outputs, editor[INPUT])
        editor.set_outputs(
            [
                (
                    editor.op("Identity", made[name]),
                    TensorSpec(name=name, dtype=each.dtype.name, shape=(batch, *each.shape[1:])),
                )
                for name, each in example.items()
            ]
        )
        return editor.finish()

    def _arranged(self, editor: GraphEditor, images: ir.Value) -> ir.Value:
        images = (
            editor.op("Transpose", images, perm=[0, 2, 3, 1]) if self._channels_last else images
        )
        return images if self._input.dtype == "float32" else editor.cast(images, self._input.dtype)
