"""Running an IR, with a compiled model for each of the first shapes that it meets."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from graphport.plugin import Artifact, GraphportError, Request, RequestError, Tensors
from graphport_openvino._device import Device, reason
from graphport_openvino._files import paths, read_ir
from graphport_openvino._options import DeviceOptions

_DEFAULT_SHAPES = 12
#: Each compiled model holds the weights once more.
_DEFAULT_BYTES = 256 << 20

_Shapes = tuple[tuple[int, ...], ...]


class _Compiled:
    """A request holds its buffers, so it is used again, and by one thread at a time."""

    def __init__(self, compile_model: Callable[[], Any]) -> None:
        self._compile_model: Callable[[], Any] | None = compile_model
        self._compiling = threading.Lock()
        self._idle: list[Any] = []

    def ready(self) -> _Compiled:
        """Compile it, once. Those for other shapes can be compiled meanwhile."""
        with self._compiling:
            if self._compile_model:
                self._model, self._compile_model = self._compile_model(), None
        return self

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._model.create_infer_request()
        # Inputs are read in place. Outputs are copied out, since the next call writes over them.
        outputs = request.infer(inputs, share_inputs=True, share_outputs=False)
        self._idle.append(request)
        return [outputs[port] for port in self._model.outputs]


class IrRunner:
    """Runs an IR. OpenVINO is faster on fixed shapes, but compiling for one takes many runs' time.

    So no compiled model is ever dropped for another: once there are enough, further shapes share
    the one with dynamic axes. That also keeps each shape's rounding the same from call to call.
    """

    thread_safe = True

    def __init__(self, artifact: Artifact, request: Request) -> None:
        self._device = Device(request)
        if lack := self._device.lack_of(artifact.precision):
            raise lack
        self._settings = self._device.settings(artifact.precision)
        self._model, self._built = read_ir(artifact)
        self._accepted: _Shapes = tuple(self._built.inputs.values())
        capacity = request.read(DeviceOptions).openvino_shapes
        if capacity is None and artifact.few_runs:
            capacity = 1  # so that both kinds of compiled model are run
        elif capacity is None:
            weights = paths(artifact)[1].stat().st_size
            capacity = max(1, min(_DEFAULT_SHAPES, _DEFAULT_BYTES // (weights + 1)))
        self._capacity = capacity
        self._compiled: dict[_Shapes, _Compiled] = {}
        self._compiling = threading.Lock()
        if not capacity or all(-1 not in shape for shape in self._accepted):
            self._compiled[self._accepted] = self._compile(self._accepted).ready()

    def run(self, feeds: Tensors) -> Tensors:
        inputs = [feeds[name] for name in self._built.inputs]
        shapes = tuple(array.shape for array in inputs)
        compiled = (self._compiled.get(shapes) or self._compiled_for(shapes)).ready()
        try:
            return dict(zip(self._built.outputs, compiled.run(inputs), strict=True))
        except RuntimeError as error:
            raise self._unfit(shapes, error) from error

    def close(self) -> None:
        with self._compiling:
            self._compiled, self._model = {}, None

    def _compiled_for(self, shapes: _Shapes) -> _Compiled:
        self._require_accepted(shapes)
        with self._compiling:
            if self._model is None:
                raise RequestError("The model has been closed.", "Load it again.")
            if shapes not in self._compiled and len(self._compiled) >= self._capacity:
                shapes = self._accepted
            if shapes not in self._compiled:
                self._compiled[shapes] = self._compile(shapes)
            return self._compiled[shapes]

    def _compile(self, shapes: _Shapes) -> _Compiled:
        model = self._model.clone()
        try:
            model.reshape(self._named(shapes))
        except RuntimeError as error:
            raise self._unfit(shapes, error) from error
        return _Compiled(partial(self._device.compile, model, self._settings))

    def _require_accepted(self, shapes: _Shapes) -> None:
        """Reshaping would change a fixed axis too."""
        for (name, accepted), shape in zip(self._built.inputs.items(), shapes, strict=True):
            pairs = zip(accepted, shape, strict=False)
            if len(accepted) != len(shape) or any(fixed not in (-1, got) for fixed, got in pairs):
                raise RequestError(
                    f"The input {name} has the shape {list(shape)}, "
                    f"and the model takes {list(accepted)}.",
                    "Give that shape, or convert the model with dynamic axes.",
                )

    def _named(self, shapes: _Shapes) -> Mapping[str, list[int]]:
        return dict(zip(self._built.inputs, map(list, shapes), strict=True))

    def _unfit(self, shapes: _Shapes, error: RuntimeError) -> GraphportError:
        return GraphportError(
            f"OpenVINO cannot run the model on {self._named(shapes)}. {reason(error)}",
            "Check the input's shape, or try fixed shapes or another backend.",
        )
