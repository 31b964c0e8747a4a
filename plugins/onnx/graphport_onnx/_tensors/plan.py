"""Settling the axes of a graph about which only its tensors are known."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

from graphport.plugin import (
    Axis,
    Capabilities,
    Extent,
    Model,
    Plan,
    Request,
    RequestError,
    Tensors,
    TensorSpec,
    note,
)
from graphport_onnx._tensors.description import TensorModel, image_axes
from graphport_onnx.examples import example_feeds
from graphport_onnx.inputs import Side, SizeOptions, batch_axis

# Nothing says which sizes an unknown network takes. Multiples of 64 suit nearly all.
_USUAL_SIDE, _STRIDE = 384, 64
_OTHER_AXIS = Axis(extent=Extent(1, None), traced=8, others=(12,))
#: The upper end of a range is tried up to this many values in an input.
_MAX_VALUES = 2**23
_OFF_STRIDE, _SHORTEST_STRIDED = (3, 6), 8


def plan(model: Model, request: Request, batch: Extent | None, capabilities: Capabilities) -> Plan:
    source = TensorModel.model_validate(model.description)
    whole = _narrow(source, request, batch, model.example)
    if batch is None and not model.example and not _runs(model, whole):
        # Published files often declare a free batch, and have 1 baked in.
        with suppress(RequestError):
            single = _narrow(source, request, Extent(1, 1))
            if _runs(model, single):
                note(
                    "The source declares a dynamic batch but fails on two inputs, "
                    "so its batch is fixed at 1."
                )
                return single
    return whole


def edge_lengths(plan: Plan) -> Iterator[dict[str, int]]:
    """Further lengths to try, which the source may refuse: the ends, and some off every stride."""
    traced = {name: axis.traced for name, axis in plan.axes.items()}
    tried = [traced, *(traced | {n: each} for n, axis in plan.axes.items() for each in axis.others)]
    values = max(math.prod(spec.shape_at(traced)) for spec in plan.inputs) if plan.inputs else 1
    edges = []
    for name, axis in plan.axes.items():
        longest = axis.extent.clamp(max(axis.traced * _MAX_VALUES // max(values, 1), axis.traced))
        high = longest if axis.extent.high else min(longest, 2 * axis.traced + 1)
        edges += [traced | {name: axis.extent.low}, traced | {name: high}]
        # Many sources refuse the lowest length, and then no short one would be checked.
        short = axis.traced
        while (short := short // 4) > axis.extent.low:
            edges.append(traced | {name: short})
    # Odd, and even with no factor of 4. Each axis gets both, and no two axes the same length.
    for turn in (0, 1):
        steps = {name: _OFF_STRIDE[(place + turn) % 2] for place, name in enumerate(plan.axes)}
        edges.append({n: _off_stride(axis, steps[n]) for n, axis in plan.axes.items()})
    for lengths in edges:
        if lengths not in tried:
            tried.append(lengths)
            yield lengths


def _off_stride(axis: Axis, step: int) -> int:
    if axis.traced < _SHORTEST_STRIDED:
        return axis.traced
    round_length = axis.traced - axis.traced % 4
    shorter = round_length - step
    return shorter if shorter >= axis.extent.low else axis.extent.clamp(round_length + step)


def _runs(model: Model, plan: Plan) -> bool:
    try:
        model.reference.run(example_feeds(plan))
    except Exception:  # the export says why
        return False
    return True


def _narrow(
    source: TensorModel, request: Request, batch: Extent | None, example: Tensors | None = None
) -> Plan:
    size = request.read(SizeOptions).size
    images = [spec for spec in source.inputs if image_axes(spec)]
    if size and not images:
        raise RequestError(
            "--size does not apply: no input of this graph looks like images.", "Leave it out."
        )
    # With several images, --size means the first, and any other that shares its axes.
    asked: dict[tuple[str, int], Extent] = {}
    if size:
        places = zip(image_axes(images[0]) or (), (size.height, size.width), strict=True)
        asked = {(images[0].name, index): extent for index, extent in places}
    if batch:
        lead = (images or source.inputs)[0]
        if not lead.shape:
            raise RequestError(
                f"--batch does not apply: the input {lead} has no axes.", "Leave it out."
            )
        asked[lead.name, 0] = batch

    settled: dict[str, Axis] = dict(source.axes)
    chosen: dict[str, Extent] = {}
    for spec in (*images, *source.inputs):
        for index, dim in enumerate(spec.shape):
            extent = asked.get((spec.name, index))
            seen = example[spec.name].shape[index] if example else None
            if isinstance(dim, str) and extent:
                if chosen.setdefault(dim, extent) != extent:
                    raise RequestError(
                        f"These axes of the source must be equal: {spec}.", "Give them one length."
                    )
                settled[dim] = _axis(spec, index, extent, seen)
            elif isinstance(dim, str):
                settled.setdefault(dim, _axis(spec, index, Extent(1, None), seen))
            elif extent and extent != Extent(dim, dim):
                raise RequestError(
                    f"The source takes {spec}, and its axis {index} cannot become {extent}.",
                    "An ONNX graph's shapes can only be narrowed. "
                    "For other shapes, convert the original checkpoint.",
                )
    axes = {name: axis for name, axis in settled.items() if not axis.extent.fixed}
    fixed = {name: axis.traced for name, axis in settled.items() if name not in axes}
    inputs = tuple(
        spec.model_copy(update={"shape": tuple(fixed.get(str(dim), dim) for dim in spec.shape)})
        for spec in source.inputs
    )
    description = source.model_copy(update={"inputs": inputs, "axes": axes}).as_json()
    return Plan(description=description, inputs=inputs, axes=axes, example=example)


def _axis(spec: TensorSpec, index: int, extent: Extent, seen: int | None) -> Axis:
    """``seen`` is the axis's length in an example."""
    if index in (image_axes(spec) or ()):
        return Side(extent, seen or _USUAL_SIDE, smallest=1, multiple=_STRIDE).axis
    if index and seen and seen > 3:  # a longer one might not fit a table of positions
        return Axis(extent=extent, traced=seen, others=(seen // 2 + 1,))
    return _OTHER_AXIS if index else batch_axis(extent)
