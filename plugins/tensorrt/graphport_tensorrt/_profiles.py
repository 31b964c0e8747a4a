"""The optimisation profile: from the axes of the plan, and the options that narrow them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from graphport.plugin import Axis, Plan, Request, RequestError, TensorSpec
from graphport_tensorrt._options import Bounds, EngineOptions, Shape, shape_text

#: For each input whose shape varies: its min, opt and max shape.
Profile = dict[str, tuple[Shape, Shape, Shape]]


@dataclass(frozen=True)
class _Span:
    low: int
    opt: int
    high: int | None


def make_profile(
    inputs: Sequence[TensorSpec], axes: Mapping[str, Axis], options: EngineOptions
) -> Profile:
    spans = {
        dim: _Span(extent.low, axes[dim].traced if index else extent.low, extent.high)
        for spec in inputs
        for index, dim in enumerate(spec.shape)
        if isinstance(dim, str)
        for extent in [axes[dim].extent]
    }
    for bounds in options.profile:
        for dim, low, opt, high in _by_axis(bounds, inputs, spans):
            extent = axes[dim].extent
            if (extent.clamp(low), extent.clamp(high)) != (low, high):
                raise RequestError(
                    f"The profile {bounds} goes beyond the graph, whose {dim} is {extent}.",
                    "Keep it within --size and --batch. --profile none clears a bundle's own.",
                )
            spans[dim] = _Span(low, opt or min(max(spans[dim].opt, low), high), high)

    for dim, span in spans.items():
        if span.high is None:
            raise _unbounded(dim)
    for flag, place, length in _optimum(inputs, options):
        span = spans[place] if isinstance(place, str) else _Span(place, place, place)
        if not span.low <= length <= (span.high or length):
            raise RequestError(
                f"{flag} asks for {length}, where the engine takes {span.low}..{span.high}.",
                "Give a value within the range of --size and --batch.",
            )
        if isinstance(place, str):
            spans[place] = replace(span, opt=length)

    def shape(spec: TensorSpec, end: str) -> Shape:
        return spec.shape_at({dim: getattr(span, end) for dim, span in spans.items()})

    return {
        spec.name: (shape(spec, "low"), shape(spec, "opt"), shape(spec, "high"))
        for spec in inputs
        if any(isinstance(dim, str) for dim in spec.shape)
    }


def require_bounds(plan: Plan, request: Request) -> None:
    """What ``make_profile`` would say of an axis with no end, as far as the plan tells."""
    covers = {dim: (dim,) for dim in plan.axes} | {spec.name: spec.shape for spec in plan.inputs}
    named = [bounds.name for bounds in request.read(EngineOptions).profile]
    if not covers.keys() >= set(named):  # a contract may yet give an input that name
        return
    bounded = {dim for name in named for dim in covers[name]}
    for dim in (dim for spec in plan.inputs for dim in spec.shape if isinstance(dim, str)):
        if dim not in bounded and plan.axes[dim].extent.high is None:
            raise _unbounded(dim)


def _unbounded(dim: str) -> RequestError:
    return RequestError(
        f"An engine needs bounds, and the axis {dim} has none.",
        f"Give ranges such as --size 320..1280 and --batch 1..8, or --profile {dim}=MIN..MAX.",
    )


def profile_json(profile: Profile) -> dict[str, dict[str, list[int]]]:
    return {
        name: dict(zip(("min", "opt", "max"), map(list, shapes), strict=True))
        for name, shapes in profile.items()
    }


def _by_axis(
    bounds: Bounds, inputs: Sequence[TensorSpec], varying: Mapping[str, object]
) -> Iterator[tuple[str, int, int | None, int]]:
    shapes = {dim: (dim,) for dim in varying} | {spec.name: spec.shape for spec in inputs}
    if bounds.name not in shapes:
        raise RequestError(
            f"The profile names {bounds.name!r}, which is not an input of the graph "
            "or a dynamic axis.",
            f"The graph takes {'; '.join(map(str, inputs))}.",
        )
    dims = shapes[bounds.name]
    columns = list(
        zip(dims, bounds.low, bounds.opt or [None] * len(dims), bounds.high, strict=False)
    )
    fixed_fit = all(isinstance(dim, str) or dim == low == high for dim, low, _, high in columns)
    if len(dims) != len(bounds.low) or not fixed_fit:
        raise RequestError(
            f"The profile goes from {shape_text(bounds.low)} to {shape_text(bounds.high)}, "
            f"and {bounds.name} is [{', '.join(map(str, dims))}].",
            "Give a length for each axis, and the graph's own for those that are fixed.",
        )
    yield from ((dim, low, opt, high) for dim, low, opt, high in columns if isinstance(dim, str))


def _optimum(
    inputs: Sequence[TensorSpec], options: EngineOptions
) -> Iterator[tuple[str, int | str, int]]:
    """The flag, the axis and the length of each optimum that was asked for."""
    images = next((spec for spec in inputs if len(spec.shape) == 4), None)
    if options.opt_batch:
        lead = images or inputs[0]
        yield "--opt-batch", (lead.shape or (1,))[0], options.opt_batch
    if options.opt_size:
        if images is None:
            raise RequestError("--opt-size does not apply: no input is an image.", "Leave it out.")
        channels_last = images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3, 4)
        sides = images.shape[1:3] if channels_last else images.shape[2:]
        for place, length in zip(sides, options.opt_size, strict=True):
            yield "--opt-size", place, length
