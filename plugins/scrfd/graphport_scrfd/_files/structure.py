"""Telling an SCRFD file by its graph. No name counts, and nothing is run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, numpy_helper

from graphport.plugin import RequestError
from graphport_scrfd._description import CLIENT_LAYOUTS, KEYPOINTS

#: The values in a row of scores, of boxes and of keypoints.
WIDTHS = (1, 4, 2 * KEYPOINTS)
_CELLS_FIRST = ([0, 2, 3, 1], [2, 3, 0, 1])
_WINDOWS = {"Conv", "MaxPool", "AveragePool"}
_SAME_SIZE = {"Relu", "Identity", "BatchNormalization", "GroupNormalization"}


@dataclass(frozen=True)
class Branch:
    """The last convolution before one of the file's outputs, and the factor that follows it."""

    output: str
    conv: NodeProto
    weight: TensorProto
    bias: TensorProto
    scale: float

    def scaled(self) -> tuple[NDArray[Any], NDArray[Any]]:
        weight, bias = map(numpy_helper.to_array, (self.weight, self.bias))
        return weight * self.scale, bias * self.scale


@dataclass(frozen=True)
class Enlargement:
    """The neck takes ``small`` to the size of ``like``."""

    small: str
    like: str
    result: str
    by_factor: bool


@dataclass(frozen=True)
class GroupNorm:
    """``source`` is reshaped into groups for ``norm``, and back again into ``result``."""

    source: str
    norm: NodeProto
    groups: int
    result: str


@dataclass(frozen=True)
class Structure:
    input: str
    #: None if the file leaves it dynamic.
    size: tuple[int, int] | None
    strides: tuple[int, ...]
    anchors: int
    #: For each stride: scores, boxes and any keypoints.
    levels: tuple[tuple[Branch, ...], ...]
    #: The only layers that a traced size or batch can have gone into.
    enlargements: tuple[Enlargement, ...]
    group_norms: tuple[GroupNorm, ...]


def recognise(model: onnx.ModelProto) -> Structure:
    """Raises ``RequestError`` with the first thing that is unlike SCRFD."""
    try:
        return _Walk(model.graph).structure()
    except (IndexError, KeyError, TypeError, ValueError, ZeroDivisionError):
        _refuse("one of its nodes is malformed")


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def _refuse(reason: str) -> NoReturn:
    raise RequestError(
        f"This is not an SCRFD file in insightface's format: {reason}.",
        "Use --loader onnx, which takes it as it is.",
    )


class _Walk:
    """Follows the image through the layers that SCRFD has, which all work at any size."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output}
        #: The stride of each map that was reached through such layers alone.
        self._strides: dict[str, float] = {}
        self._enlargements: list[Enlargement] = []
        self._group_norms: list[GroupNorm] = []

    def structure(self) -> Structure:
        outputs = [value.name for value in self._graph.output]
        count = len(outputs)
        strides = next((s for s in CLIENT_LAYOUTS if count in (2 * len(s), 3 * len(s))), None)
        if strides is None:
            _refuse(f"it has {count} outputs, and not 6, 9, 10 or 15")
        if any(tensor.external_data for tensor in self._graph.initializer):
            _refuse("its weights lie in another file")
        image, size = self._input()
        self._strides[image] = 1
        for node in self._graph.node:
            if not node.domain and (stride := self._follow(node, image)):
                self._strides[node.output[0]] = stride
        anchors = CLIENT_LAYOUTS[strides]
        levels = tuple(
            tuple(
                self._branch(output, stride, anchors * width, scores=width == 1)
                for output, width in zip(outputs[level :: len(strides)], WIDTHS, strict=False)
            )
            for level, stride in enumerate(strides)
        )
        if len(self._enlargements) != 2:
            _refuse("its neck does not merge three levels")
        return Structure(
            image, size, strides, anchors, levels, (*self._enlargements,), (*self._group_norms,)
        )

    def _input(self) -> tuple[str, tuple[int, int] | None]:
        match [value for value in self._graph.input if value.name not in self._constants]:
            case [image] if image.type.tensor_type.elem_type == TensorProto.FLOAT:
                match [max(dim.dim_value, 0) for dim in image.type.tensor_type.shape.dim]:
                    case [0 | 1, 3, 0, 0]:
                        return image.name, None
                    case [0 | 1, 3, height, width] if height and width:
                        return image.name, (height, width)
        _refuse("it does not take one float32 image, with both sides fixed or both dynamic")

    def _follow(self, node: NodeProto, image: str) -> float | None:
        """The stride of the node's result, if that is a map."""
        kind, strides = node.op_type, self._strides
        if kind == "Constant" and node.attribute[0].name == "value":
            self._constants[node.output[0]] = node.attribute[0].t
        elif kind in ("Identity", "Unsqueeze") and node.input[0] in self._constants:
            self._pass_constant_on(node)
        if not node.input or (image in node.input and kind != "Conv"):
            return None  # a file that normalises by itself must not be given normalised images
        first, *others = node.input
        if kind in ("Add", "Mul"):
            return self._combine(node)
        if kind == "Reshape":
            return self._ungroup(node)
        if first not in strides or not all(name in self._constants for name in others if name):
            return None
        if kind in _WINDOWS:
            down, across = attributes(node).get("strides", (1, 1))
            return strides[first] * down if down == across else None
        return strides[first] if kind in _SAME_SIZE else None

    def _pass_constant_on(self, node: NodeProto) -> None:
        constant = self._constants[node.input[0]]
        if node.op_type == "Unsqueeze":
            stated = attributes(node).get("axes")
            axes = stated or numpy_helper.to_array(self._constants[node.input[1]]).tolist()
            dims = list(constant.dims)
            for axis in sorted(axis % (len(dims) + len(axes)) for axis in axes):
                dims.insert(axis, 1)
            constant = numpy_helper.from_array(numpy_helper.to_array(constant).reshape(dims))
        self._constants[node.output[0]] = constant

    def _combine(self, node: NodeProto) -> float | None:
        """A map with a value for each channel, or the sum of two maps."""
        known, other = sorted(node.input, key=lambda name: name not in self._strides)
        stride = self._strides.get(known)
        if stride and other in self._constants:
            return stride if math.prod(self._constants[other].dims[-2:]) == 1 else None
        if not stride or node.op_type != "Add":
            return None
        resize = self._maker(other, "Resize", "Upsample")
        if resize and attributes(resize).get("mode", b"nearest") == b"nearest":
            if self._strides.get(resize.input[0]) != 2 * stride:
                return None
            by_factor = not any(resize.input[3:])
            self._enlargements.append(Enlargement(resize.input[0], known, other, by_factor))
            return stride
        return stride if self._strides.get(other) == stride else None

    def _ungroup(self, node: NodeProto) -> float | None:
        norm = self._maker(node.input[0], "InstanceNormalization")
        grouping = norm and self._maker(norm.input[0], "Reshape")
        if not (norm and grouping and (scale := self._constants.get(norm.input[1]))):
            return None
        source = grouping.input[0]
        self._group_norms.append(GroupNorm(source, norm, scale.dims[0], node.output[0]))
        return self._strides.get(source)

    def _branch(self, output: str, stride: int, channels: int, *, scores: bool) -> Branch:
        chain: list[NodeProto] = []
        name, scale = output, 1.0
        while len(chain) < 3 and (node := self._maker(name, "Sigmoid", "Reshape", "Transpose")):
            chain.append(node)
            name = node.input[0]
        kinds = [node.op_type for node in chain]
        moves = [node for node in chain if node.op_type != "Sigmoid"]
        if (
            [node.op_type for node in moves] != ["Reshape", "Transpose"]
            or ("Sigmoid" in kinds) != scores
            or attributes(moves[1]).get("perm") not in _CELLS_FIRST
        ):
            _refuse(f"its output {output} is not a map laid out in rows, in the usual order")
        if not scores and (product := self._maker(name, "Mul")):
            name, factor = sorted(product.input, key=lambda each: each in self._constants)
            if factor not in self._constants or math.prod(self._constants[factor].dims) != 1:
                _refuse(f"its output {output} is scaled by more than one number")
            scale = numpy_helper.to_array(self._constants[factor]).item()
        conv = self._maker(name, "Conv")
        if conv is None or name not in self._strides:
            _refuse(f"its output {output} comes from layers that SCRFD does not have")
        weight, *bias = (self._constants[each] for each in conv.input[1:] if each)
        if not bias or list(weight.dims[2:]) != [3, 3] or weight.dims[0] != channels:
            _refuse(f"its output {output} is not from a 3x3 convolution with {channels} channels")
        if self._strides[name] != stride:
            _refuse(f"its output {output} has stride {self._strides[name]}, and not {stride}")
        return Branch(output, conv, weight, bias[0], scale)

    def _maker(self, name: str, *kinds: str) -> NodeProto | None:
        node = self._makers.get(name)
        return node if node and node.op_type in kinds and not node.domain else None
