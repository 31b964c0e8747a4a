"""Writing graphs, and the weights of a large one, which stay in files while it is converted.

Such a tensor is ONNX's external data with an absolute location, so the graph needs no folder.
"""

import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, TensorProto

from graphport._support.files import DATA_SUFFIX

#: Of weights in one ONNX file. Protocol Buffers end at 2 GiB, and the nodes need room too.
MOST_BYTES = 2 * 10**9
#: Runtimes map weights by pages. Smaller tensors stay in the graph, for shape inference to read.
PAGE = 4096
_GRAPH_FIELD = 7
_folder: ContextVar[Path | None] = ContextVar("weights_folder", default=None)


def is_large(graph: ModelProto) -> bool:
    """Whether the weights of ``graph`` are over the 2 GB that one ONNX file holds."""
    return sum(map(_size, all_tensors(graph))) > MOST_BYTES


def add_weights(graph: ModelProto, arrays: Mapping[str, Any]) -> None:
    """For exporters: make ``arrays`` initializers of ``graph``, in a file if it is then large."""
    size = sum(map(_size, all_tensors(graph))) + sum(each.nbytes for each in arrays.values())
    file = _new_file(folder) if size > MOST_BYTES and (folder := _folder.get()) else None
    for name, array in arrays.items():
        tensor = onnx.numpy_helper.from_array(array, name)
        if file:
            _move_out([tensor], file, str(file))
        graph.graph.initializer.add().CopyFrom(tensor)


@contextmanager
def weights_in(folder: Path) -> Iterator[None]:
    """Where ``add_weights`` writes meanwhile."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def settled(graph: ModelProto, folder: Path) -> ModelProto:
    """``graph`` with all of its weights, or if it is large, with them in a file of ``folder``."""
    tensors = list(all_tensors(graph))
    if sum(map(_size, tensors)) <= MOST_BYTES:
        take_in(tensors)
    elif inner := [each for each in tensors if each.HasField("raw_data") and _size(each) >= PAGE]:
        _move_out(inner, file := _new_file(folder), str(file))
        return deepcopy(graph)  # a message keeps its memory as long as it lives
    return graph


def write_graph(graph: ModelProto, path: Path, **fields: Any) -> None:
    """Write ``graph`` to ``path``. The weights of a large one go beside it, to ``<path>.data``.

    ``fields`` take the place of the model's own, such as ``producer_name``.
    """
    tensors = list(all_tensors(graph))
    large = sum(map(_size, tensors)) > MOST_BYTES
    if large or any(map(is_external, tensors)):
        graph = deepcopy(graph)
        if large:
            (data := path.with_name(path.name + DATA_SUFFIX)).write_bytes(b"")
            _move_out(all_tensors(graph), data, data.name)
        else:
            take_in(all_tensors(graph))
    # Weight by weight: serializing the whole would take three times its size.
    model = _part(graph, lambda field: field.name not in ("graph", *fields))
    model.MergeFrom(ModelProto(**fields))
    body, weights = _without_initializers(graph.graph), graph.graph.initializer
    length = body.ByteSize() + sum(GraphProto(initializer=[each]).ByteSize() for each in weights)
    with path.open("wb") as file:
        file.write(_part(model, lambda field: field.number < _GRAPH_FIELD).SerializeToString())
        file.write(_varint(_GRAPH_FIELD << 3 | 2) + _varint(length) + body.SerializeToString())
        file.writelines(GraphProto(initializer=[each]).SerializeToString() for each in weights)
        file.write(_part(model, lambda field: field.number > _GRAPH_FIELD).SerializeToString())


def outline(graph: ModelProto, keep: Collection[str] = ()) -> ModelProto:
    """A copy of ``graph`` that takes its weights as inputs, but for small ones and ``keep``.

    It is for tools that copy what they are given, such as onnx's checker and shape inference.
    """
    model: ModelProto = _part(graph, lambda field: field.name != "graph")
    model.graph.CopyFrom(_without_initializers(graph.graph))
    inputs = {value.name for value in graph.graph.input}
    for each in graph.graph.initializer:
        stored = is_external(each) or each.HasField("raw_data")  # or the checker must see it
        if _size(each) < PAGE or each.name in keep or not stored:
            model.graph.initializer.add().CopyFrom(each)
        elif each.name not in inputs:
            value = onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            model.graph.input.append(value)
    for tensor in filter(is_external, all_tensors(model)):
        point_at(tensor, "#", 0, _size(tensor))  # onnx's mark for data that is in no file
    return model


def all_tensors(message: Any) -> Iterator[TensorProto]:
    """Every tensor in ``message``, a graph or a part of one.

    onnx's own search leaves out sparse tensors, among others.
    """
    if isinstance(message, TensorProto):
        yield message
    elif isinstance(message, onnx.NodeProto):
        for attribute in message.attribute:
            yield from all_tensors(attribute)
    else:
        for field, value in message.ListFields():
            if field.message_type and field.message_type.name != "ValueInfoProto":
                for inner in [value] if isinstance(value, Message) else value:
                    yield from all_tensors(inner)


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.external_data) or tensor.data_location == TensorProto.EXTERNAL


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def take_in(tensors: Iterable[TensorProto]) -> None:
    for tensor in filter(is_external, tensors):
        tensor.raw_data = _read(tensor)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _read(tensor: TensorProto) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if not (file := Path(entries.get("location", ""))).is_absolute():
        raise ValueError(f"The data of {tensor.name!r} was not loaded; read_graph does that.")
    with file.open("rb") as stream:
        stream.seek(int(entries.get("offset", 0)))
        return stream.read(int(entries.get("length", -1)))


def _move_out(tensors: Iterable[TensorProto], file: Path, location: str) -> None:
    with file.open("ab") as stream:
        for tensor in tensors:
            if _size(tensor) < PAGE:
                take_in([tensor])
            elif data := _read(tensor) if is_external(tensor) else tensor.raw_data:
                stream.write(bytes(-stream.tell() % PAGE))
                point_at(tensor, location, stream.tell(), len(data))
                stream.write(data)


def _new_file(folder: Path) -> Path:
    handle, name = tempfile.mkstemp(DATA_SUFFIX, dir=folder)
    os.close(handle)
    return Path(name)


def _size(tensor: TensorProto) -> int:
    """From its shape, since reading or measuring its data would copy it."""
    width = 1
    with suppress(KeyError):
        width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return abs(math.prod(tensor.dims)) * width


def _without_initializers(graph: GraphProto) -> GraphProto:
    body: GraphProto = _part(graph, lambda field: field.name != "initializer")
    return body


def _part(message: Any, wanted: Callable[[Any], bool]) -> Any:
    return type(message)(**{f.name: value for f, value in message.ListFields() if wanted(f)})


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)
