"""YOLOX-Pose and RTMO, which find the people and their keypoints at once."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport.plugin import RequestError, note
from graphport_openmmlab._detectors import settings
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_openmmlab._pose.keypoints import keypoints_of
from graphport_openmmlab._pose.pipeline import PosePipeline
from graphport_openmmlab._pose.swaps import SWAPS
from graphport_torch import altered, reference_mode
from graphport_torch.tensors import (
    as_rows,
    gather_rows,
    masked_indices,
    nms_indices,
    padded_top_k,
)
from graphport_vision import Canvas, Decoding, Detections, DetectorTrace, Rows, Selection, SizeRule
from graphport_vision.pose import OneStagePose

_MOST_POSES, _MOST_CANDIDATES = 100, 2000


def describe_one_stage(built: Built) -> Parts:
    model, own = built.model, built.model.test_cfg
    require_known(getattr(model, "head", None), "predict", ("YOLOXPoseHead", "RTMOHead"))
    pipeline = PosePipeline(built, ("BottomupResize",))
    (step,) = pipeline.transforms
    several = own.get("flip_test") or own.get("multiscale_test") or step.aug_scales
    if (
        several
        or step.use_udp
        or step.resize_mode != "fit"
        or model.head.head_module.num_classes != 1
    ):
        raise RequestError(
            "This one-stage pose model is set up in a way that is not supported.",
            "Supported is one class at one scale, with resize_mode='fit', and no flip test or UDP.",
        )
    note(
        f"NMS takes an image's {_MOST_CANDIDATES} best candidates. The model has no limit on its "
        f"poses, and a graph needs one: {_MOST_POSES}, unless --max-detections gives another."
    )
    rule = Selection(
        score_threshold=own.get("score_thr", 0.01),
        iou_threshold=own.get("nms_thr", 1),
        max_detections=_MOST_POSES,
        max_candidates=min(own.get("nms_pre", _MOST_CANDIDATES), _MOST_CANDIDATES),
        clip_to_image=True,
    )
    keypoints, multiple = keypoints_of(built, model.head.num_keypoints), step.size_factor
    description = OneStagePose(
        preprocess=pipeline.describe(step.pad_val),
        size_rule=SizeRule(smallest=multiple, multiple=multiple),
        decoding=Decoding(rows=Rows(kept=("keypoints", "keypoint_scores")), classes=1),
        selection=settings.with_builtin_nms(rule, built, is_final=True),
        skeleton=keypoints.skeleton,
    )
    return Parts(
        task="one-stage-pose",
        network=_Network(model, description.selection),
        outputs=description.decoding.maps,
        description=description.as_json(),
        reference=partial(_trace, model, pipeline),
        class_count=len(keypoints.names),
        labels=keypoints.names,
        swaps=SWAPS,
    )


def _rows(maps: Any) -> Tensor:
    return torch.cat([as_rows(each, int(each.shape[1])) for each in maps], 1)


def _candidates(head: Any, outputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Each cell's box [B, N, 4] and score [B, N, 1], and its x, y and stride [N, 3]."""
    sizes = [each.shape[2:] for each in outputs[0]]
    grids = head.prior_generator.grid_priors(sizes, device="cpu")
    cells = torch.cat(
        [
            torch.cat([grid, grid[:, :1] * 0 + stride], 1)
            for grid, stride in zip(grids, head.featmap_strides, strict=True)
        ]
    )
    scores = _rows(outputs[0]).sigmoid()
    if not hasattr(head, "dcc"):
        scores = scores * _rows(outputs[1]).sigmoid()
    moves = _rows(outputs[1 if hasattr(head, "dcc") else 2])
    return head.decode_bbox(moves, cells[:, :2], cells[:, 2]), scores, cells


class _Network(nn.Module):
    def __init__(self, model: Any, rule: Selection) -> None:
        super().__init__()
        self.model, self._rule = model, rule

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        head, rule = self.model.head, self._rule
        assert rule.max_candidates
        outputs = head(self.model.extract_feat(images))
        boxes, scores, cells = _candidates(head, outputs)
        values, ranked = padded_top_k(scores[..., 0], rule.max_candidates)
        places, kept = nms_indices(gather_rows(boxes, ranked), (values >= 0).float()[:, None], rule)
        rows = ranked.gather(1, kept)
        cells, count = cells[rows], head.num_keypoints
        if hasattr(head, "dcc"):
            visible, own = (
                gather_rows(_rows(outputs[3]), rows),
                gather_rows(boxes, rows).flatten(0, 1),
            )
            areas = torch.cat(
                [(own[:, :2] + own[:, 2:]) / 2, (own[:, 2:] - own[:, :2]) * head.bbox_padding], 1
            )
            features = gather_rows(_rows(outputs[4]), rows).flatten(0, 1)
            points = head.dcc.forward_test(features, areas, cells.flatten(0, 1)[:, :2])
            points = points.reshape(-1, rule.max_detections, count, 2)
        else:
            visible = gather_rows(_rows(outputs[4]), rows)
            moves = gather_rows(_rows(outputs[3]), rows).reshape(-1, rule.max_detections, count, 2)
            points = moves * cells[:, :, None, 2:] + cells[:, :, None, :2]
        return boxes, scores, masked_indices(rows, places >= 0), points, visible.sigmoid()


@reference_mode()
def _trace(
    model: Any, pipeline: PosePipeline, image: NDArray[np.uint8], canvas: Canvas
) -> DetectorTrace:
    sized, step = copy.copy(pipeline), copy.copy(pipeline.transforms[0])
    step.input_size, sized.transforms = canvas.size[::-1], [step]
    tensor, samples = sized.prepare(image)
    features = model.extract_feat(tensor)
    outputs = model.head(features)
    boxes, scores, _ = _candidates(model.head, outputs)
    maps = {"row_boxes": boxes.numpy(), "row_scores": scores.numpy()}
    return DetectorTrace(tensor.numpy(), maps, partial(_predict, model, outputs, samples))


@reference_mode()
def _predict(model: Any, outputs: Any, samples: Any, rule: Selection) -> Detections:
    head = altered(model.head, forward=lambda _: outputs)
    # Just under 1, since RTMO fails where it skips NMS.
    asked = {"score_thr": rule.score_threshold, "nms_thr": min(rule.iou_threshold, 1 - 1e-6)}
    instances = head.predict(None, samples, asked | {"nms_pre": rule.max_candidates})
    (sample,) = model.add_pred_to_datasample(instances, None, copy.deepcopy(samples))
    found = sample.pred_instances[: rule.max_detections]
    return Detections(
        found.bboxes.clip(0, sample.ori_shape[::-1] * 2).astype(np.float32),
        found.scores,
        found.labels.astype(np.int32),
        keypoints=found.keypoints.astype(np.float32),
        keypoint_scores=found.keypoint_scores,
    )
