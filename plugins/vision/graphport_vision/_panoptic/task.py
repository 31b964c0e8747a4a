"""Choosing between the two kinds of panoptic model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphport.plugin import Adapter, Capabilities, Extent, Model, Plan, Request, RequestError
from graphport_vision._detection import plan as detection
from graphport_vision._detection.options import NmsOptions, SelectionOptions
from graphport_vision._image_plan import plan_images
from graphport_vision._image_sizes import with_image_sizes
from graphport_vision._map_task import require_raw
from graphport_vision._panoptic.description import QuerySegmenter, StackedSegmenter
from graphport_vision._panoptic.queries import QueryAdapter
from graphport_vision._panoptic.stack import StackAdapter


def plan(model: Model, request: Request, batch: Extent | None, capabilities: Capabilities) -> Plan:
    if "decoding" in model.description:
        return detection.plan(model, request, batch, capabilities, StackedSegmenter)
    require_raw(request, "masks are merged")
    segmenter = QuerySegmenter.model_validate(model.description)
    own = {"score_threshold": segmenter.score_threshold}
    given = request.read(SelectionOptions).model_dump(exclude_none=True)
    for name in (given.keys() | request.read(NmsOptions).model_fields_set) - own.keys():
        raise RequestError(
            f"--{name.replace('_', '-')} does not apply: this model has no NMS.", "Leave it out."
        )
    planned = plan_images(segmenter.model_copy(update=given), request, batch, capabilities, **own)
    return with_image_sizes(planned) if segmenter.image_sizes else planned


def adapter(description: Mapping[str, Any], labels: Sequence[str], request: Request) -> Adapter:
    kind = StackAdapter if "decoding" in description else QueryAdapter
    return kind(description, labels, request)
