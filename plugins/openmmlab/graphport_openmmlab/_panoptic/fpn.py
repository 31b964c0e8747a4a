"""Panoptic FPN: a Mask R-CNN, and a head for the stuff."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphport_openmmlab._detectors.two_stage import describe_stages
from graphport_openmmlab._detectors.two_stage.network import TwoStage
from graphport_openmmlab._detectors.two_stage.reference import Stages
from graphport_openmmlab._panoptic import as_segments
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_openmmlab._swaps.norms import FOR_LARGE_MAPS
from graphport_torch import reference_mode
from graphport_torch.tensors import far_corner
from graphport_vision import Canvas, Selection
from graphport_vision.panoptic import Segments, StackedSegmenter, StackedTrace

_STUFF = "stuff_logits"


def describe(built: Built) -> Parts:
    model, fusion = built.model, built.model.panoptic_fusion_head
    for method in ("_predict_single", "_lay_masks"):
        require_known(fusion, method, ["HeuristicFusionHead"])
    require_known(model.semantic_head, "predict", ["BaseSemanticHead"])
    described = describe_stages(built, model).as_json()
    described["decoding"]["rows"]["carried"] = [_STUFF]
    segmenter = StackedSegmenter(
        **described,
        most_overlap=fusion.test_cfg.mask_overlap,
        least_stuff=fusion.test_cfg.stuff_area_limit,
    )
    return Parts(
        task="panoptic-segmentation",
        network=_Network(model, segmenter),
        outputs=segmenter.decoding.maps,
        description=segmenter.as_json(),
        reference=partial(_trace, built, segmenter),
        swaps=FOR_LARGE_MAPS,
        class_count=fusion.num_classes,
    )


class _Network(TwoStage):
    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.model.extract_feat(images)
        stuff = self.model.semantic_head(features)["seg_preds"]
        return *self.detect(features, far_corner(images)), stuff


@reference_mode()
def _trace(
    built: Built, segmenter: StackedSegmenter, image: NDArray[np.uint8], canvas: Canvas
) -> StackedTrace:
    from mmengine.structures import InstanceData

    model, (tensor, (sample,)) = built.model, built.pipeline.prepare(image, canvas)
    stages = Stages(model, segmenter, tensor, sample.metainfo)
    maps = stages.maps | {_STUFF: model.semantic_head(stages.features)["seg_preds"].numpy()}

    @reference_mode()
    def merge(rule: Selection) -> Segments:
        found = stages.select(rule)
        masks = np.array(list(found.masks or ()), bool).reshape(-1, *sample.ori_shape)
        arrays = {
            "bboxes": found.boxes,
            # Only their order counts, and mmdet's sort would shuffle equal ones.
            "scores": -np.arange(len(found), dtype=np.float32),
            "labels": found.labels,
            "masks": masks,
        }
        things = InstanceData(**{name: torch.from_numpy(each) for name, each in arrays.items()})
        stuff = model.semantic_head.predict(stages.features, [sample.metainfo], rescale=True)
        (merged,) = model.panoptic_fusion_head.predict([things], stuff)
        return as_segments(merged, model.panoptic_fusion_head)

    return StackedTrace(tensor.numpy(), maps, stages.select, merge=merge)
