"""Applying a request, and what the backend can take, to a detector."""

from __future__ import annotations

from graphport.plugin import (
    Capabilities,
    Extent,
    Model,
    Plan,
    Request,
    RequestError,
    note,
)
from graphport_vision._detection.description import Detector
from graphport_vision._detection.options import SelectionOptions
from graphport_vision._image_task import plan_images
from graphport_vision._prompts.plan import with_text_input


def plan(model: Model, request: Request, batch: Extent | None, capabilities: Capabilities) -> Plan:
    detector = Detector.model_validate(model.description)
    own = detector.selection.model_dump(include=set(SelectionOptions.model_fields))
    given = request.read(SelectionOptions).model_dump(exclude_none=True)
    detector = detector.model_copy(
        update={"selection": detector.selection.model_copy(update=given)}
    )
    asked = request.given.get("outputs")
    if (
        "NonMaxSuppression" in capabilities.unsupported_operators
        and (asked or detector.outputs) == "final"
    ):
        if asked:
            raise RequestError(
                "The backend cannot take NMS in the graph.", "Use --outputs decoded."
            )
        note(
            "The backend cannot take NMS in the graph, so its outputs are decoded; "
            "`run` does the rest."
        )
        detector = detector.model_copy(update={"outputs": "decoded"})
    return with_text_input(plan_images(detector, request, batch, **own), capabilities)
