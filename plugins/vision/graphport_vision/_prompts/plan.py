"""The second input of a model that takes its prompts at run time."""

from __future__ import annotations

from dataclasses import replace

from graphport.plugin import (
    Axis,
    Capabilities,
    Extent,
    Model,
    Plan,
    Request,
    RequestError,
    TensorSpec,
)
from graphport_vision._detection import plan as detection
from graphport_vision._detection.description import Detector
from graphport_vision._names import TEXT_FEATURES, TEXTS
from graphport_vision._prompts.options import PromptLimitOptions


def plan(model: Model, request: Request, batch: Extent | None, capabilities: Capabilities) -> Plan:
    """A detector's plan, with the text features if it takes them."""
    planned = detection.plan(model, request, batch, capabilities)
    detector = Detector.model_validate(planned.description)
    prompts, asked = detector.prompts, request.read(PromptLimitOptions).max_texts
    if prompts is None:
        if asked:
            raise RequestError(
                "--max-texts does not apply: this model takes no texts at run time.",
                "Leave it out, or add --runtime-texts.",
            )
        return planned
    most, own = asked or prompts.most, len(model.labels)
    if most and most < own:
        raise RequestError(
            f"--max-texts is {most}, and the bundle's own texts are {own}.",
            "Raise it, or give fewer with --texts.",
        )
    extent = Extent(1 + prompts.padding, most and most + prompts.padding)
    traced = extent.clamp(max(2, own + prompts.padding))  # exporters take 1 for a constant
    other = extent.clamp(traced + 3)
    axis = Axis(extent=extent, traced=traced, others=(extent.low if other == traced else other,))
    spec = TensorSpec(
        name=TEXT_FEATURES,
        dtype="float32",
        shape=(planned.inputs[0].shape[0], TEXTS, prompts.width),
        meaning="a row of length 1 for each text"
        + (", and last the padding prompt's" if prompts.padding else ""),
    )
    detector = detector.model_copy(update={"prompts": prompts.model_copy(update={"most": most})})
    return replace(
        planned,
        description=detector.as_json(),
        inputs=(*planned.inputs, spec),
        axes={**planned.axes, TEXTS: axis},
        settings={**planned.settings, "max_texts": most},
    )
