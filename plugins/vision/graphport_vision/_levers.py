"""The options that ``tune`` tries on a model for images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphport.plugin import Lever


def for_images(description: Mapping[str, Any]) -> Sequence[Sequence[Lever]]:
    settled = description["embed_preprocess"] or description["preprocess"]["color_order"] == "grey"
    return [] if settled else [[Lever({"embed_preprocess": True})]]


def for_detectors(description: Mapping[str, Any]) -> Sequence[Sequence[Lever]]:
    smaller = Lever({"pad_to_stride": True}, exact=False, exports=True)
    selecting = [
        Lever({"select_first": True}),
        Lever({"nms": "plain"}, exact=False),  # it limits the candidates
        Lever({"outputs": "decoded"}),
    ]
    padding = [] if description["pad_to_stride"] else [[smaller]]
    return [*padding, selecting, *for_images(description)]
