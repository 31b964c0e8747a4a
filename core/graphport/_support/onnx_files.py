"""Reading a user's ONNX file, with its weights from nowhere but its own folder."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphport._support.files import depends_on, limit_tensors, refuse_failed_download
from graphport._support.messages import RequestError, brief
from graphport._support.weights import PAGE, all_tensors, is_external, is_large, point_at, take_in

_FIX = "Download or export it again. A file with external data needs that data beside it."


def read_graph(path: Path) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    """The graph at ``path`` with its weights, and the files that they came from.

    The weights of a graph that ``is_large`` stay in those files.
    """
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
    parts = find_weights(graph, path)
    limit_tensors(sum(length for *_, length in parts), f"The weights of {path}")
    large = bool(parts) and is_large(graph)
    take_in(tensor for tensor, _, length in parts if length < PAGE or not large)
    return graph, (path, *sorted({file for _, file, _ in parts}))


def find_weights(graph: onnx.ModelProto, path: Path) -> list[tuple[onnx.TensorProto, Path, int]]:
    """Give the external tensors absolute locations. Returns each with its file and length."""
    parts = []
    for tensor in filter(is_external, all_tensors(graph)):
        file, offset, length = _place(tensor, path)
        point_at(tensor, os.path.realpath(file), offset, length)
        parts.append((tensor, file, length))
    return parts


def data_locations(path: Path) -> set[str]:
    """The files that the graph at ``path`` names for its weights."""
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return set()
    entries = (entry for tensor in all_tensors(graph) for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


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
