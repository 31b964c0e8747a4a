"""The DETR family. mmdet drops the padding's mask when it exports; this network keeps it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport_openmmlab._detectors import settings
from graphport_openmmlab._padding_mask import PaddedInput, masks_padding
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_openmmlab._swaps.sampling import cell_places, tokens
from graphport_torch import altered, reference_mode
from graphport_torch.queries import QueryChoice
from graphport_torch.tensors import far_corner
from graphport_vision import (
    Admission,
    Canvas,
    Decoding,
    Detections,
    Detector,
    DetectorTrace,
    Proposals,
    Rows,
    Selection,
)

_MODELS = ("DETR", "ConditionalDETR", "DABDETR", "DeformableDETR", "DINO")
_HEADS = ("DETRHead", "ConditionalDETRHead", "DABDETRHead", "DeformableDETRHead")


def describe(built: Built) -> Parts:
    model, head = built.model, built.model.bbox_head
    deformable = require_known(model, "pre_transformer", ("DETR", "DeformableDETR")) != "DETR"
    for method in ("pre_decoder", "forward_decoder"):
        require_known(model, method, _MODELS)
    require_known(head, "predict", _HEADS)
    require_known(head, "_predict_by_feat_single", _HEADS[:1])
    chooses = getattr(model, "as_two_stage", False)
    rows = Rows(proposals=Proposals(interact=True) if chooses else None)
    detector = Detector(
        preprocess=built.pipeline.preprocess,
        size_rule=_size_rule(built, chooses),
        decoding=Decoding(rows=rows, classes=head.num_classes),
        selection=Selection(
            score_threshold=0,
            admission=None if head.loss_cls.use_sigmoid else Admission(best_class_only=True),
            iou_threshold=1,
            max_detections=(head.test_cfg or {}).get("max_per_img", model.num_queries),
            clip_to_image=True,
        ),
        image_sizes=masks_padding(built),
    )
    return Parts(
        task="detection",
        network=_Network(model, deformable),
        outputs=rows.maps,
        description=detector.as_json(),
        reference=partial(_trace, built, detector),
        class_count=head.num_classes,
    )


def _size_rule(built: Built, chooses: bool) -> Any:
    """A model that chooses its queries among the cells needs as many cells."""
    rule = settings.size_rule(built, 1)
    if not chooses:
        return rule
    with reference_mode():
        maps = built.model.extract_feat(built.blank((128, 128)))
    strides = [128 // each.shape[2] for each in maps]
    side = rule.smallest
    while sum((side // stride) ** 2 for stride in strides) < built.model.num_queries:
        side += 32
    return rule.model_copy(update={"smallest": side})


def _last_layer(
    model: Any, features: Any, samples: Any, choice: QueryChoice
) -> tuple[Tensor, Tensor]:
    """The logits and the boxes from which the head predicts."""
    model = altered(model, pre_decoder=partial(choice.within, model.pre_decoder))
    head = altered(model.bbox_head, predict_by_feat=lambda *outputs, **_: outputs)
    logits, boxes = head.predict(
        **model.forward_transformer(features, samples), batch_data_samples=[]
    )
    return logits[-1], boxes[-1]


def _rows(head: Any, logits: Tensor, boxes: Tensor, corner: Tensor) -> tuple[Tensor, Tensor]:
    """``corner`` [B, 1, 4] is each image's (width, height, width, height)."""
    scores = logits.sigmoid() if head.loss_cls.use_sigmoid else logits.softmax(2)[..., :-1]
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centres - halves, centres + halves], 2).clamp(0, 1) * corner, scores


class _Network(nn.Module):
    def __init__(self, model: Any, deformable: bool) -> None:
        super().__init__()
        self.model, self._deformable = model, deformable

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
        features, choice = self.model.extract_feat(images), QueryChoice()
        padded = PaddedInput(images, sizes)
        if self._deformable:
            model = _Levels(self.model, features, padded).model()
        else:
            inputs = _single_level(self.model, features[-1], padded)
            model = altered(self.model, pre_transformer=lambda *_: inputs)
        logits, boxes = _last_layer(model, features, None, choice)
        corner = (
            far_corner(images) if sizes is None else sizes.flip(1).repeat(1, 2)[:, None].float()
        )
        return *_rows(model.bbox_head, logits, boxes, corner), *choice.seen


def _single_level(model: Any, maps: Tensor, padded: PaddedInput) -> tuple[Any, Any]:
    mask = padded.mask(maps)
    places, flat = tokens(model.positional_encoding(mask)), mask.flatten(1)
    encoder = {"feat": tokens(maps), "feat_mask": flat, "feat_pos": places}
    return encoder, {"memory_mask": flat, "memory_pos": places}


class _Levels:
    """Deformable DETR's steps that go over the levels, whose sizes stay dynamic in a trace."""

    def __init__(self, model: Any, features: Sequence[Tensor], padded: PaddedInput) -> None:
        self._model, self._features = model, features
        self._masks = [padded.mask(each) for each in features]
        self._shapes = torch.stack([torch._shape_as_tensor(each)[2:] for each in features])
        valid = [
            torch.stack([(~mask[:, 0]).float().sum(1), (~mask[:, :, 0]).float().sum(1)], 1)
            for mask in self._masks
        ]
        self._ratios = torch.stack(valid, 1) / self._shapes.flip(1).float()
        #: Each level's cells [B, cells, 2], as shares of the image.
        self._centres = [
            (cell_places(maps) + 0.5) / each[:, None]
            for maps, each in zip(features, valid, strict=True)
        ]

    def model(self) -> Any:
        points = torch.cat(self._centres, 1)[:, :, None] * self._ratios[:, None]
        encoder = altered(self._model.encoder, get_encoder_reference_points=lambda *_, **__: points)
        return altered(
            self._model,
            encoder=encoder,
            pre_transformer=self._inputs,
            gen_encoder_output_proposals=self._proposals,
        )

    def _inputs(self, *_: Any) -> tuple[Any, Any]:
        model = self._model
        places = [
            tokens(model.positional_encoding(mask)) + model.level_embed[level]
            for level, mask in enumerate(self._masks)
        ]
        mask = torch.cat([each.flatten(1) for each in self._masks], 1)
        common = {
            "spatial_shapes": self._shapes,
            "level_start_index": None,  # for mmcv's compiled operator alone
            "valid_ratios": self._ratios,
        }
        cells = torch.cat(list(map(tokens, self._features)), 1)
        encoder = {"feat": cells, "feat_mask": mask, "feat_pos": torch.cat(places, 1)}
        return encoder | common, {"memory_mask": mask, **common}

    def _proposals(self, memory: Tensor, mask: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        boxes = torch.cat(
            [
                torch.cat([centres, centres * 0 + 0.05 * 2**level], 2)
                for level, centres in enumerate(self._centres)
            ],
            1,
        )
        inside = ((boxes > 0.01) & (boxes < 0.99)).float().sum(2, keepdim=True) > 3.5
        unused = mask[..., None] | ~inside
        logits = (boxes / (1 - boxes)).log().masked_fill(unused, float("inf"))
        model = self._model
        return model.memory_trans_norm(model.memory_trans_fc(memory.masked_fill(unused, 0))), logits


@reference_mode()
def _trace(
    built: Built, detector: Detector, image: NDArray[np.uint8], canvas: Canvas
) -> DetectorTrace:
    tensor, (sample,) = built.pipeline.prepare(image, canvas)
    if not detector.image_sizes:
        sample.set_metainfo({"img_shape": canvas.size})
    model, features = built.model, built.model.extract_feat(tensor)
    corner = torch.tensor(sample.img_shape[::-1] * 2)

    @reference_mode()
    def run(chosen: NDArray[Any] | None = None) -> DetectorTrace:
        choice = QueryChoice(chosen)
        logits, boxes = _last_layer(model, features, [sample], choice)
        shown = (*_rows(model.bbox_head, logits, boxes, corner), *choice.seen)
        return DetectorTrace(
            tensor.numpy(),
            {name: each.numpy() for name, each in zip(detector.decoding.maps, shown, strict=True)},
            partial(_predict, model.bbox_head, logits, boxes, sample.metainfo),
            replay=run if choice.seen else None,
        )

    return run()


@reference_mode()
def _predict(
    head: Any, logits: Tensor, boxes: Tensor, meta: dict[str, Any], rule: Selection
) -> Detections:
    pairs = logits[0].numel() if head.loss_cls.use_sigmoid else logits.shape[1]
    head = altered(head, test_cfg={"max_per_img": min(rule.max_detections, pairs)})
    (found,) = head.predict_by_feat([logits], [boxes], batch_img_metas=[meta], rescale=True)
    return settings.as_detections(found[found.scores > rule.score_threshold], meta, rule)
