"""Running a source graph as it stands, to have something to compare with."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from graphport.graphs import all_tensors, is_large, write_graph
from graphport.plugin import Extent, RequestError, Tensors, brief, scratch_folder
from graphport_onnx._noise import noisy_sessions, with_noise

_FATAL_ONLY = 4
_CPU = "CPUExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def import_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library starts
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and those of the nodes in its branches and loops."""
    yield from filter(None, node.input)
    for each in node.attribute:
        for body in (each.g, *each.graphs):
            yield from (name for inner in body.node for name in reads(inner))


def _open(graph: onnx.ModelProto, threads: int = 0) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY  # the source's wrong declarations get repaired
    start = partial(runtime.InferenceSession, sess_options=options, providers=[_CPU])
    try:
        if is_large(graph):
            graph, folder = _with_relative_locations(graph)
            options.add_session_config_entry(_DATA_FOLDER, folder)
            return start(graph.SerializeToString())
        with scratch_folder() as scratch:  # a session would keep a copy of the bytes
            write_graph(graph, scratch / "source.onnx")
            return start(str(scratch / "source.onnx"))
    except (MemoryError, OSError):
        raise
    except Exception as error:
        reason = re.sub(r"Load model from .*? failed:", "", brief(error))
        raise RequestError(
            f"ONNX Runtime cannot load the source, so nothing could be checked. {reason}",
            "Export it again with standard operators, or upgrade ONNX Runtime.",
        ) from error


def _with_relative_locations(graph: onnx.ModelProto) -> tuple[onnx.ModelProto, str]:
    """ONNX Runtime takes no others. Also gives the folder that they start from."""
    graph = deepcopy(graph)
    entries = (entry for tensor in all_tensors(graph) for entry in tensor.external_data)
    locations = [entry for entry in entries if entry.key == "location"]
    folder = os.path.commonpath([Path(entry.value).parent for entry in locations] or [Path()])
    for entry in locations:
        entry.value = Path(entry.value).relative_to(folder).as_posix()
    return graph, folder


class SourceRunner:
    """Opens its session on first use, since ``inspect`` loads a source without running it."""

    def __init__(
        self, graph: onnx.ModelProto, batch: Extent | None = None, threads: int = 0
    ) -> None:
        self._threads = threads
        self._graph = graph
        self._batch = batch

    @cached_property
    def _session(self) -> Any:
        return _open(self._graph, self._threads)

    def open(self) -> None:
        """Report now if the source cannot be loaded."""
        assert self._session

    def __call__(self, feeds: Tensors) -> Tensors:
        names = [output.name for output in self._graph.graph.output]
        if self._batch and self._batch.fixed and len(next(iter(feeds.values()))) < self._batch.low:
            # A reference is given one input at a time.
            filled = {name: array.repeat(self._batch.low, 0) for name, array in feeds.items()}
            return {name: array[:1] for name, array in self(filled).items()}
        session, noisy = self._session, noisy_sessions.get()
        if noisy is not None:
            session = noisy[self] = noisy.get(self) or _open(with_noise(self._graph))
        return dict(zip(names, session.run(names, dict(feeds)), strict=True))
