"""Running graphs that are not delivered: the FP32 network, and candidates."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx

from graphport._session import Session
from graphport.plugin._data import Interface
from graphport.plugin._options import Request
from graphport.plugin._records import Artifact, Backend, Contract


@dataclass(frozen=True)
class Bench:
    backend: Backend
    folder: Path
    interface: Interface

    @contextmanager
    def open(self, graph: onnx.ModelProto, contract: Contract | None = None) -> Iterator[Session]:
        """One graph at a time: the next takes its file."""
        model = self.folder / "candidate.onnx"
        model.write_bytes(graph.SerializeToString())
        artifact = Artifact(model, self.folder, axes=self.interface.axes)
        with closing(self.backend.open(artifact, Request())) as runner:
            yield Session(runner, self.interface, contract)
