"""Settling the axes of a graph about which only its tensors are known."""

from __future__ import annotations

from contextlib import suppress

from graphport.graphs import example_feeds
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
from graphport_vision._image_model import SizeRule
from graphport_vision._options import SizeOptions
from graphport_vision._sizes import Side, batch_axis
from graphport_vision._tensors.description import TensorModel, image_axes

# Nothing says which sizes an unknown network takes. Multiples of 64 suit nearly all.
_USUAL_SIDE, _SIDE_RULE = 384, SizeRule(smallest=1, multiple=64)
_OTHER_AXIS = Axis(extent=Extent(1, None), traced=8, others=(12,))


def plan(model: Model, request: Request, batch: Extent | None, capabilities: Capabilities) -> Plan:
    source = TensorModel.model_validate(model.description)
    whole = _narrow(source, request, batch, model.example)
    if batch is None and not model.example and not _runs(model, whole):
        # Published files often declare a free batch, and have 1 baked in.
        with suppress(RequestError):
            single = _narrow(source, request, Extent(1, 1))
            if _runs(model, single):
                note(
                    "The source declares a free batch but fails on two inputs, "
                    "so its batch is fixed at 1."
                )
                return single
    return whole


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
                        f"The source ties these axes together: {spec}.", "Give them one length."
                    )
                settled[dim] = _axis(spec, index, extent, seen)
            elif isinstance(dim, str):
                settled.setdefault(dim, _axis(spec, index, Extent(1, None), seen))
            elif extent and extent != Extent(dim, dim):
                raise RequestError(
                    f"The source takes {spec}, and its axis {index} cannot become {extent}.",
                    "An ONNX graph's shapes can only be narrowed. "
                    "Convert the original checkpoint for others.",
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
        return Side(extent, seen or _USUAL_SIDE, _SIDE_RULE).axis
    if index and seen and seen > 3:  # a longer one might not fit a table of positions
        return Axis(extent=extent, traced=seen, others=(seen // 2 + 1,))
    return _OTHER_AXIS if index else batch_axis(extent)
