"""Running the search's graphs and builds, with as few starts of a runtime as will do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import onnx

from graphport.plugin import (
    Artifact,
    Backend,
    Build,
    Contract,
    Interface,
    Request,
    Runner,
    Session,
    Tensors,
    threads_per_call,
)


@dataclass(frozen=True)
class GraphRunner:
    """Runs graphs on the fallback backend, for two threads at a time."""

    backend: Backend
    folder: Path
    interface: Interface
    _numbers: Iterator[int] = field(default_factory=count)

    @contextmanager
    def open(self, graph: onnx.ModelProto, contract: Contract | None = None) -> Iterator[Session]:
        model = self.folder / f"candidate-{next(self._numbers)}.onnx"
        model.write_bytes(graph.SerializeToString())
        artifact = Artifact(model, self.folder, axes=self.interface.axes, few_runs=True)
        with closing(self.backend.open(artifact, Request({"threads": threads_per_call()}))) as own:
            yield Session(own, self.interface, contract)
        model.unlink()


@contextmanager
def started_once(build: Build) -> Iterator[Build]:
    """The build, for checks that share each backend's runner: one may take seconds to start."""
    with ExitStack() as stack:
        yield replace(
            build,
            targets=[
                replace(
                    target,
                    backend=replace(target.backend, open=_Shared(target.backend, build, stack)),
                    artifact=replace(target.artifact, few_runs=True),
                )
                for target in build.targets
            ],
        )


class _Shared:
    """Stands for a backend's ``open``, and for the runner that it gives for the build's model."""

    def __init__(self, backend: Backend, build: Build, stack: ExitStack) -> None:
        self._backend, self._model, self._stack = backend, build.model, stack
        self._runner: Runner | None = None

    def __call__(self, artifact: Artifact, request: Request) -> Runner:
        if artifact.model != self._model:  # such as verification's probe
            return self._backend.open(artifact, request)
        if self._runner is None:
            self._runner = self._stack.enter_context(closing(self._backend.open(artifact, request)))
            self.thread_safe = getattr(self._runner, "thread_safe", False)
            self.spare_memory = getattr(self._runner, "spare_memory", None)
        return self

    def run(self, feeds: Tensors) -> Tensors:
        assert self._runner
        return self._runner.run(feeds)

    def close(self) -> None:
        """It stays open until the checks are done."""
