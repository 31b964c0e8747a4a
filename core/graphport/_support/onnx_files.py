"""Reading a user's ONNX file, with its weights from nowhere but its own folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from graphport._support.files import depends_on, limit_tensors, refuse_failed_download
from graphport._support.messages import RequestError, brief

_FIX = "Download or export it again. A file with external data needs that data beside it."


def read_graph(path: Path) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    """The graph at ``path`` with its weights, and the files that they came from."""
    depends_on(path)
    try:
        limit_tensors(path.stat().st_size, str(path))
        graph = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError) as error:
        refuse_failed_download(path)
        cause = f"{path} is missing, cut short, or not an ONNX file. {brief(error)}"
        raise RequestError(cause, _FIX) from error
    standard = any(each.domain in ("", "ai.onnx") for each in graph.opset_import)
    if not (graph.graph.node and graph.graph.output and standard):
        refuse_failed_download(path)
        raise RequestError(f"{path} holds no complete ONNX graph.", _FIX)
    parts = [(tensor, *_place(tensor, path)) for tensor in _external_tensors(graph)]
    limit_tensors(sum(length for *_, length in parts), f"The weights of {path}")
    for tensor, file, offset, length in parts:
        with file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return graph, (path, *sorted({file for _, file, *_ in parts}))


def has_external_data(path: Path) -> bool:
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return False
    return any(_external_tensors(graph))


def _external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Wherever they are. onnx's own search leaves out sparse tensors, among others."""
    if isinstance(message, onnx.TensorProto):
        if message.external_data or message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for inner in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(inner)


def _place(tensor: onnx.TensorProto, model: Path) -> tuple[Path, int, int]:
    """The file, the offset and the length."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    name = entries.get("location", "")
    try:
        file = model.parent / name
        # A hub's cache links both files to blobs in one other folder.
        folders = (Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent)
        if not any(map(Path(os.path.realpath(file)).is_relative_to, folders)):
            raise RequestError(
                f"{model} has its weights in {name}, outside its own folder.",
                "Such files are not read. Save the model with its data beside it.",
            )
        depends_on(file)
        size = file.stat().st_size
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
    except (OSError, ValueError, TypeError) as error:
        cause = f"The weights of {model} cannot be read from {name!r}. {brief(error)}"
        raise RequestError(cause, _FIX) from error
    if not (file.is_file() and 0 <= offset <= offset + length <= size):
        raise RequestError(f"{file}, with the weights of {model}, is cut short.", _FIX)
    return file, offset, length
