"""Running and verifying a graph by its tensors alone."""

from __future__ import annotations

import mimetypes
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphport.plugin import (
    Adapter,
    Case,
    Meter,
    NetworkReference,
    Observation,
    Plan,
    Request,
    RequestError,
    Task,
    Tensors,
    TensorSpec,
    UnavailableError,
    ValidationSet,
    find_record,
    install_line,
    read_arrays,
    readable,
)
from graphport_onnx._tensors.description import TensorModel, image_axes
from graphport_onnx._tensors.metrics import TensorMeter
from graphport_onnx._tensors.plan import edge_lengths
from graphport_onnx.examples import example_feeds
from graphport_onnx.inputs import InputOptions, files_below, to_verify

#: The record through which a plugin that knows images extends this task.
_EXTENSION = "image-tensors"
_UNSCALED_SEED = 3
#: A factor, and a shift as a share of the range.
_OTHER_VALUES = {
    "far larger values": (255, 0),
    "smaller values": (0.1, 0.2),
    "lower values": (2, -1.5),
}
_TAKES_TENSORS = (
    "This model comes from a plain ONNX file or module, whose pre-processing is not known, "
    "so it takes tensors and not images."
)
_HOW_TO_FEED = (
    "Give an .npz file with an array for each input, or an .npy file if there is one input."
)


class Outputs(dict[str, Any]):
    """The graph's outputs, by name."""

    def to_json(self) -> dict[str, Any]:
        def values(array: NDArray[Any]) -> Any:  # JSON has no NaN or infinity
            return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()

        return {"outputs": {name: values(array) for name, array in self.items()}}

    def lines(self) -> list[str]:
        return [
            f"{name} {array.dtype} {list(array.shape)}"
            + (f", from {array.min():.4g} to {array.max():.4g}" if array.size else "")
            for name, array in self.items()
        ]


def adapter(description: Mapping[str, Any], labels: Sequence[str], request: Request) -> Adapter:
    """The extension's adapter for a graph that takes images, if that is installed."""
    model = TensorModel.model_validate(description)
    if model.detections or any(map(image_axes, model.inputs)):
        try:
            return find_record(Task, _EXTENSION).adapter(description, labels, request)
        except UnavailableError as error:
            if model.detections:
                raise UnavailableError(
                    "This graph lists detections, and comparing them needs the vision plugin.",
                    f"Install it: {install_line('vision')}",
                ) from error
    return TensorAdapter(description, labels, request)


def meter(adapter: TensorAdapter, request: Request) -> Meter:
    return adapter.meter()


class TensorAdapter(Adapter):
    """Feeds a graph arrays, and compares its outputs value by value.

    Args:
        description: What ``describe_tensors`` made, with the plan's axes.
        labels: Not used, as tensors have no classes.
        request: The options of the command.
    """

    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        self.model = TensorModel.model_validate(description)

    def read(self, path: Path) -> Tensors:
        return self.prepare(path)

    def examples(self) -> Sequence[Tensors]:
        traced = {name: axis.traced for name, axis in self.model.axes.items()}
        return [self._case(1, traced).sample]

    def prepare(self, item: Any) -> Tensors:
        inputs = self.model.inputs
        if isinstance(item, str | os.PathLike):
            item = _read_arrays(Path(item))
        arrays = {inputs[0].name: item} if isinstance(item, np.ndarray) else item
        wanted = "; ".join(map(str, inputs))
        if not isinstance(arrays, Mapping) or set(arrays) != {spec.name for spec in inputs}:
            raise RequestError(
                f"The model takes these arrays: {wanted}.", "Give each of them, by name."
            )
        for spec in inputs:
            array = np.asarray(arrays[spec.name])
            fits = array.dtype == spec.dtype and array.ndim == len(spec.shape)
            if not fits or not all(map(self._allows, spec.shape, array.shape)):
                raise RequestError(
                    f"The model takes {spec}, not {array.dtype} {list(array.shape)}.",
                    "The `inspect` command shows its inputs.",
                )
        return {spec.name: np.asarray(arrays[spec.name]) for spec in inputs}

    def feed(self, sample: Tensors) -> Tensors:
        return sample

    def interpret(self, outputs: Tensors, sample: Tensors) -> Outputs:
        return Outputs(outputs)

    def find(self, paths: Sequence[Path]) -> Sequence[Path]:
        found = []
        for path in paths:
            files = list(filter(_is_array_file, files_below(path))) if path.is_dir() else [path]
            if not files or not path.exists():
                raise RequestError(f"There are no arrays at {path}. {_TAKES_TENSORS}", _HOW_TO_FEED)
            found += files
        return found

    def user_inputs(self, request: Request, fallback: Sequence[ValidationSet]) -> Sequence[Path]:
        given = request.read(InputOptions)
        if given.annotations:
            raise RequestError(
                "--annotations does not apply: a plain ONNX file has no metric.", "Leave it out."
            )
        return self.find(given.images)

    def cases(self, plan: Plan, request: Request) -> Sequence[Callable[[], Case]]:
        traced = {name: axis.traced for name, axis in plan.axes.items()}
        varied = [
            traced | {name: other} for name, axis in plan.axes.items() for other in axis.others
        ]
        # Seed 0 is all zeros, and one has pixels up to 255. The first case sets the limits.
        examples = [(seed, traced) for seed in (1, 0, 2, _UNSCALED_SEED)]
        examples += enumerate(varied, _UNSCALED_SEED + 1)
        return [
            *(partial(self._case, seed, lengths) for seed, lengths in examples),
            *(partial(self._edge_case, lengths) for lengths in edge_lengths(plan)),
            *(partial(self._other_values, traced, *each) for each in _OTHER_VALUES.items()),
            *[partial(self._given_example, plan)] * bool(plan.example),
            *(
                partial(self._own_case, path)
                for path, _ in readable(
                    self.read, to_verify(self.user_inputs(request, ()), request)
                )
            ),
        ]

    def expect(self, reference: NetworkReference, case: Case) -> Observation:
        return Observation({"outputs": reference.run(case.sample)})

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        return Observation({"outputs": outputs})

    def better_inputs(self) -> str:
        return "Give --images with typical inputs, as .npz files, whose outputs differ."

    def fingerprint(self) -> Any:
        return self.model.as_json()

    def meter(self) -> Meter:
        """The metric of the accuracy budget."""
        return TensorMeter()

    def pixels(self, number: int, height: int, width: int) -> NDArray[Any]:
        """Random uint8 pixels [height, width, 3], for an input that looks like images.

        Args:
            number: The same number gives the same pixels.
            height: Of the input.
            width: Of the input.
        """
        return np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)

    def _allows(self, dim: int | str, length: int) -> bool:
        return (
            self.model.axes[dim].extent.clamp(length) == length
            if isinstance(dim, str)
            else dim == length
        )

    def _given_example(self, plan: Plan) -> Case:
        sample = example_feeds(plan)
        return Case("your example", sample, sample, keep=False)

    def _edge_case(self, lengths: Mapping[str, int]) -> Case:
        return replace(self._case(2, lengths), keep=False, optional=True)

    def _other_values(
        self, lengths: Mapping[str, int], name: str, change: tuple[float, float]
    ) -> Case:
        """Callers are not bound to the example's range of values."""
        case = self._case(1, lengths)
        sample = {
            key: np.asarray(change[0] * array + change[1] * np.ptp(array), array.dtype)
            if array.dtype == np.float32 and array.size
            else array
            for key, array in case.sample.items()
        }
        return Case(f"{case.name}, with {name}", sample, sample, keep=False, optional=True)

    def _own_case(self, path: Path) -> Case:
        sample = self.prepare(path)
        return Case(str(path), sample, sample, keep=False)

    def _case(self, seed: int, lengths: Mapping[str, int]) -> Case:
        sample = {
            spec.name: _example(spec, spec.shape_at(lengths), seed, self.pixels)
            for spec in self.model.inputs
        }
        for name, (low, high) in self.model.ranges.items():
            sample[name] = _within(sample[name], low, high, seed)
        shapes = ", ".join("x".join(map(str, array.shape)) for array in sample.values())
        return Case(
            f"{f'example {seed}' if seed else 'zeros'} at {shapes}", sample, sample, keep=True
        )


def _example(
    spec: TensorSpec, shape: tuple[int, ...], seed: int, pixels: Callable[..., NDArray[Any]]
) -> NDArray[Any]:
    """Pixels where images seem to be wanted, and seeded noise elsewhere."""
    is_float = "float" in spec.dtype
    if seed == 0:  # integers may be sizes or divisors, which 0 would break
        return np.full(shape, 0 if is_float or spec.dtype == "uint8" else 1, spec.dtype)
    places = image_axes(spec)
    if places and (is_float or spec.dtype == "uint8"):
        channels = shape[1] if places == (2, 3) else shape[3]
        sides = shape[places[0]], shape[places[1]]
        batch = np.stack([pixels(seed + row - 1, *sides) for row in range(shape[0])])
        batch = batch[..., [2, 1, 0, 0][:channels]]
        batch = batch.transpose(0, 3, 1, 2) if places == (2, 3) else batch
        return np.ascontiguousarray(
            batch / 128 - 1 if is_float and seed != _UNSCALED_SEED else batch, spec.dtype
        )
    random = np.random.default_rng([seed, *spec.name.encode()])
    return np.asarray(
        random.standard_normal(shape) if is_float else random.integers(0, 2, shape), spec.dtype
    )


def _within(array: NDArray[Any], low: float, high: float, seed: int) -> NDArray[Any]:
    if not seed:
        values = array.clip(low, high)
    elif array.dtype.kind in "iu" and array.dtype != np.uint8:
        values = np.random.default_rng(seed).integers(int(low), int(high) + 1, array.shape)
    elif array.size > 1:
        values = np.interp(array, (array.min(), array.max()), (low, high))
    else:
        values = array.clip(low, high)
    return np.asarray(values, array.dtype)


def _is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def _read_arrays(path: Path) -> Any:
    if (mimetypes.guess_type(path)[0] or "").startswith("image/"):
        raise RequestError(f"{path} holds no arrays. {_TAKES_TENSORS}", _HOW_TO_FEED)
    return read_arrays(path)
