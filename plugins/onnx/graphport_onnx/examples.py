"""Example feeds for a plan, and the output shapes that a network gives for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphport.plugin import Plan, RequestError, Tensors, TensorSpec, brief

__all__ = ["example_feeds", "measure_outputs"]


def example_feeds(plan: Plan, lengths: Mapping[str, int] | None = None) -> Tensors:
    """The example of ``plan``, or seeded noise, at these ``lengths`` or else the traced ones."""
    lengths = {name: axis.traced for name, axis in plan.traced_axes.items()} | dict(lengths or {})
    if plan.example:
        return {s.name: _repeated(plan.example[s.name], s.shape_at(lengths)) for s in plan.inputs}
    random = np.random.default_rng(0)
    return {
        spec.name: random.random(spec.shape_at(lengths), dtype=np.float32).astype(spec.dtype)
        for spec in plan.inputs
    }


def _repeated(array: Any, shape: Sequence[int]) -> Any:
    for axis, length in enumerate(shape):
        array = array.take(np.arange(length), axis, mode="wrap")
    return np.array(array)


def measure_outputs(run: Callable[[Tensors], Tensors], plan: Plan) -> tuple[TensorSpec, ...]:
    """Find a network's output shapes: ``run`` it at several lengths of each axis of ``plan``.

    Exporters and shape inference declare too much as varying, and some files too little.
    """

    def outputs_at(lengths: Mapping[str, int]) -> Tensors:
        feeds = example_feeds(plan, lengths)
        try:
            return run(feeds)
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
            raise RequestError(
                f"The source network cannot take {shapes}. {brief(error)}",
                "Ask for a fixed size and batch that it takes, such as its own.",
            ) from error

    base = outputs_at({})
    shapes: dict[str, list[int | str]] = {name: list(array.shape) for name, array in base.items()}
    trials = [
        (name, axis.traced, other)
        for name, axis in plan.traced_axes.items()
        for other in axis.others
    ]
    for axis, traced, other in trials:
        for name, array in outputs_at({axis: other}).items():
            for index, pair in enumerate(zip(base[name].shape, array.shape, strict=False)):
                if pair[0] != pair[1]:
                    follows = pair == (traced, other) and shapes[name][index] in (traced, axis)
                    shapes[name][index] = axis if follows else f"{name}_dim{index}"
    return tuple(
        TensorSpec(name=name, dtype=base[name].dtype.name, shape=tuple(shape))
        for name, shape in shapes.items()
    )
