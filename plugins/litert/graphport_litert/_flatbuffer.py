"""The tensors and operators of a .tflite file, and its bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from graphport_onnx.fixed import unsupported

_TYPES = ("bool", "float16", "float32", "int8", "int32", "int64", "uint8")
_LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Grid:
    """The integers of a tensor stand for ``(integers - zero) * scale``."""

    scale: NDArray[Any]
    zero: int = 0
    #: With several scales: the axis along which they lie.
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    grid: Grid | None = None
    #: A constant's.
    values: NDArray[Any] | None = None


@dataclass(frozen=True)
class _Operator:
    name: str
    inputs: Sequence[Tensor | None]
    output: Tensor
    options: Any


def options(kind: str, **fields: Any) -> Any:
    """One of the schema's tables of options, such as "Conv2D"."""
    table = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        getattr(table, name)  # the table would take a misspelt name too
        setattr(table, name, value)
    return table


class ModelWriter:
    """With ``half``, the weights are stored in FP16. LiteRT widens them when it loads the file."""

    def __init__(self, half: bool) -> None:
        self._half = half
        self._operators: list[_Operator] = []

    def constant(self, values: Any, dtype: Any = None, grid: Grid | None = None) -> Tensor:
        array = np.asarray(values, dtype, order="C")
        return Tensor(array.shape, array.dtype, grid, array)

    def weights(self, values: NDArray[Any]) -> Tensor:
        if not self._half or np.abs(values).max() > _LARGEST_HALF:
            return self.constant(values)
        return self.add("DEQUANTIZE", [self.constant(values, np.float16)], values.shape, "float32")

    def add(
        self,
        name: str,
        inputs: Sequence[Tensor | None],
        shape: Sequence[int],
        dtype: Any = None,
        grid: Grid | None = None,
        options: Any = None,
    ) -> Tensor:
        """An operator. Its output has the first input's type, unless ``dtype`` says otherwise."""
        output = Tensor(tuple(shape), np.dtype(dtype or next(filter(None, inputs)).dtype), grid)
        self._operators.append(_Operator(name, inputs, output, options))
        return output

    def finish(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
        """The file, with a signature of these names, and without what no output needs."""
        outputs, named = dict(outputs), set(inputs.values())
        for name, tensor in outputs.items():
            if tensor in named or tensor.values is not None:  # each name needs a computed tensor
                outputs[name] = self.reshape(tensor, tensor.shape)
            named.add(tensor)
        needed = set(outputs.values())
        operators: list[_Operator] = []
        for operator in reversed(self._operators):
            if operator.output in needed:
                needed.update(filter(None, operator.inputs))
                operators.insert(0, operator)
        used = [*inputs.values(), *(t for o in operators for t in (*o.inputs, o.output) if t)]
        places = {tensor: place for place, tensor in enumerate(dict.fromkeys(used))}
        names = {tensor: name for name, tensor in (*inputs.items(), *outputs.items())}
        codes = list(dict.fromkeys(operator.name for operator in operators))

        graph = schema.SubGraphT()
        graph.tensors = [_tensor(t, names.get(t, f"tensor_{n}"), n + 1) for t, n in places.items()]
        graph.inputs, graph.outputs = ([places[t] for t in s.values()] for s in (inputs, outputs))
        graph.operators = [_operator(each, codes.index(each.name), places) for each in operators]
        signature = schema.SignatureDefT()
        signature.signatureKey = "serving_default"
        signature.inputs, signature.outputs = (
            [_named(name, places[each]) for name, each in side.items()]
            for side in (inputs, outputs)
        )
        model = schema.ModelT()
        model.version, model.description = 3, "graphport"
        model.subgraphs, model.signatureDefs = [graph], [signature]
        model.operatorCodes = list(map(_code, codes))
        model.buffers = [schema.BufferT(), *(_Buffer(tensor.values) for tensor in places)]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return self.add(
            "RESHAPE", [tensor, self.constant(shape, np.int32)], shape, None, tensor.grid
        )

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        shape = [tensor.shape[axis] for axis in order]
        if list(order) == sorted(order):
            return tensor
        if (moved := [axis for axis in order if tensor.shape[axis] > 1]) == sorted(moved):
            return self.reshape(tensor, shape)
        return self.add(
            "TRANSPOSE", [tensor, self.constant(order, np.int32)], shape, None, tensor.grid
        )


class _Buffer:
    """As the schema's own, but aligned for the vector instructions that read it in place."""

    def __init__(self, values: NDArray[Any] | None) -> None:
        self._values = values

    def Pack(self, builder: flatbuffers.Builder) -> Any:  # noqa: N802
        data = None
        if self._values is not None:
            builder.Prep(16, self._values.nbytes)
            data = builder.CreateByteVector(self._values.tobytes())
        schema.BufferStart(builder)
        if data:
            schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)


def type_code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _TYPES:
        raise unsupported("LiteRT", f"tensors of {dtype.name}")
    return int(getattr(schema.TensorType, dtype.name.upper()))


def _tensor(tensor: Tensor, name: str, buffer: int) -> Any:
    table = schema.TensorT()
    table.name, table.shape, table.buffer = name, list(tensor.shape), buffer
    table.type, table.hasRank = type_code(tensor.dtype), True
    if grid := tensor.grid:
        table.quantization = schema.QuantizationParametersT()
        table.quantization.scale = np.ravel(grid.scale).tolist()
        table.quantization.zeroPoint = [grid.zero] * grid.scale.size
        table.quantization.quantizedDimension = grid.axis
    return table


def _operator(operator: _Operator, code: int, places: Mapping[Tensor, int]) -> Any:
    table = schema.OperatorT()
    table.opcodeIndex, table.outputs = code, [places[operator.output]]
    table.inputs = [places[each] if each else -1 for each in operator.inputs]
    if operator.options:
        kind = type(operator.options).__name__.removesuffix("T")
        table.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        table.builtinOptions = operator.options
    return table


def _code(name: str) -> Any:
    table, builtin = schema.OperatorCodeT(), schema.BuiltinOperator
    table.builtinCode = getattr(builtin, name)
    table.deprecatedBuiltinCode = min(table.builtinCode, builtin.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return table


def _named(name: str, place: int) -> Any:
    table = schema.TensorMapT()
    table.name, table.tensorIndex = name, place
    return table
