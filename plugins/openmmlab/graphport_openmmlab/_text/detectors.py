"""DBNet and DBNet++."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport.plugin import RequestError
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_torch import reference_mode
from graphport_vision import Canvas, MapsTrace
from graphport_vision.text import Outlining, TextDetector, TextRegions


def describe(built: Built) -> Parts:
    head = built.model.det_head
    rule = head.postprocessor
    require_known(rule, "get_text_instances", ["DBPostprocessor"])
    require_known(head, "predict", ["DBHead"])
    if list(rule.rescale_fields or ()) != ["polygons"]:
        raise RequestError(
            f"The postprocessor has rescale_fields={rule.rescale_fields}, which is not supported.",
            "Leave it at ['polygons'], for results in the original image's pixels.",
        )
    outlining = Outlining(
        threshold=rule.mask_thr,
        most_contours=rule.max_candidates + 1,  # as mmocr counts
        tolerance=rule.epsilon_ratio,
        least_score=rule.min_text_score,
        growth=rule.unclip_ratio,
        shape="quad" if rule.text_repr_type == "quad" else "polygon",
        least_side=rule.min_text_width,
    )
    pipeline = built.pipeline
    detector = TextDetector(
        preprocess=pipeline.preprocess, size_rule=pipeline.size_rule, outlining=outlining
    )
    return Parts(
        task="text-detection",
        network=_Network(built.model),
        outputs=("text_map",),
        description=detector.as_json(),
        reference=partial(_trace, built),
        class_count=1,
        labels=("text",),
    )


class _Network(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        head = self.model.det_head
        chances: Tensor = head.binarize(self.model.extract_feat(images)).sigmoid()[:, 0]
        return chances


@reference_mode()
def _trace(built: Built, image: NDArray[np.uint8], canvas: Canvas) -> MapsTrace:
    head, (tensor, samples) = built.model.det_head, built.pipeline.prepare(image, canvas)
    chances = head(built.model.extract_feat(tensor), samples, mode="predict")
    found = head.postprocessor(chances, samples)[0].pred_instances
    order = np.argsort(-found.scores.numpy(), kind="stable")
    polygons = tuple(np.reshape(found.polygons[i], (-1, 2)).astype(np.float32) for i in order)
    regions = TextRegions(polygons, found.scores.numpy()[order])
    return MapsTrace(tensor.numpy(), {"text_map": chances.numpy()}, regions)
