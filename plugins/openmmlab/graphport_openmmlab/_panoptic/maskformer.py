"""MaskFormer and Mask2Former."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from graphport.plugin import RequestError, note
from graphport_openmmlab._detectors import settings
from graphport_openmmlab._padding_mask import PaddedInput, masks_padding
from graphport_openmmlab._panoptic import as_segments
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_openmmlab._swaps.norms import FOR_LARGE_MAPS
from graphport_openmmlab._swaps.sampling import tokens
from graphport_torch import altered, reference_mode
from graphport_vision import Canvas, MapsTrace
from graphport_vision.panoptic import QuerySegmenter


def describe(built: Built) -> Parts:
    head, fusion = built.model.panoptic_head, built.model.panoptic_fusion_head
    masked = (
        require_known(head, "forward", ("MaskFormerHead", "Mask2FormerHead")) != "MaskFormerHead"
    )
    for method in ("predict", "panoptic_postprocess"):
        require_known(fusion, method, ["MaskFormerFusionHead"])
    if not masked:
        require_known(
            head.pixel_decoder, "forward", ("PixelDecoder", "TransformerEncoderPixelDecoder")
        )
    own = fusion.test_cfg
    if not own.get("panoptic_on", True):
        raise RequestError(
            "This model gives instances alone (panoptic_on is off), which is not supported.",
            "Set model.test_cfg.panoptic_on=True in the config, or with "
            "--cfg-options. The objects then have no overlaps.",
        )
    if own.get("instance_on"):
        note("The bundle gives the panoptic segments. Those of instance_on are left out.")
    segmenter = QuerySegmenter(
        preprocess=built.pipeline.preprocess,
        size_rule=settings.size_rule(built, 32),
        things=fusion.num_things_classes,
        score_threshold=own.get("object_mask_thr", 0.8),
        least_share=own.get("iou_thr", 0.8),
        inside_only=own.get("filter_low_score", False),
        image_sizes=not masked and masks_padding(built),
        choices=head.num_transformer_decoder_layers if masked else 0,
    )
    return Parts(
        task="panoptic-segmentation",
        network=(_Mask2Former if masked else _MaskFormer)(built.model),
        outputs=segmenter.maps,
        description=segmenter.as_json(),
        reference=partial(_trace, built, segmenter),
        swaps=FOR_LARGE_MAPS,
        class_count=fusion.num_classes,
    )


def _masks(embedded: Tensor, features: Tensor) -> Tensor:
    return (embedded @ features.flatten(2)).reshape(*embedded.shape[:2], *features.shape[2:])


class _MaskFormer(nn.Module):
    """mmdet's own makes the padding's mask image by image, which a trace takes for constants."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        head, features = self.model.panoptic_head, self.model.extract_feat(images)
        mask = PaddedInput(images, sizes).mask(features[-1])
        pixels, memory = _decode_pixels(head.pixel_decoder, features, mask)
        memory = tokens(head.decoder_input_proj(memory))
        queries = head.query_embed.weight + 0 * memory[:, :1]
        last = head.transformer_decoder(
            query=0 * queries,
            key=memory,
            value=memory,
            query_pos=queries,
            key_pos=tokens(head.decoder_pe(mask)),
            key_padding_mask=mask.flatten(1),
        )[-1]
        return head.cls_embed(last), _masks(head.mask_embed(last), pixels)


def _decode_pixels(decoder: Any, features: Sequence[Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
    """The features of the masks, and those that the queries attend to."""
    from mmdet.models.layers import PixelDecoder

    if not hasattr(decoder, "encoder"):
        plain: tuple[Tensor, Tensor] = decoder(features, None)
        return plain
    top = decoder.encoder_in_proj(features[-1])
    places = tokens(decoder.positional_encoding(mask))
    encoded = decoder.encoder(query=tokens(top), query_pos=places, key_padding_mask=mask.flatten(1))
    rest = altered(decoder, last_feat_conv=decoder.encoder_out_proj)
    memory = encoded.transpose(1, 2).reshape_as(top)
    whole: tuple[Tensor, Tensor] = PixelDecoder.forward(rest, [*features[:-1], memory], None)
    return whole


class _Attention:
    """Watches which cells Mask2Former's queries attend to, and can dictate them."""

    def __init__(self, head: Any, dictated: Sequence[NDArray[Any]] = ()) -> None:
        self._head, self._dictated = head, dictated
        self.logits: list[Tensor] = []
        self.features = torch.zeros(0)

    def own(self, queries: Tensor, features: Tensor, size: Any) -> tuple[Tensor, ...]:
        """mmdet's step, for the reference."""
        classes, masks, blocked = self._head._forward_head(queries, features, size)
        for chosen in self._dictated[len(self.logits) :][:1]:
            blocked = torch.from_numpy(chosen).expand_as(blocked)
        self._watch(masks, features, size)
        return classes, masks, blocked

    def traced(self, queries: Tensor, features: Tensor, size: Any) -> tuple[Tensor, ...]:
        head = self._head
        queries = head.transformer_decoder.post_norm(queries)
        masks = _masks(head.mask_embed(queries), features)
        logits = self._watch(masks, features, size)
        blocked = logits[:, None].expand(-1, head.num_heads, -1, -1).flatten(0, 1) < 0
        return head.cls_embed(queries), masks, blocked

    def _watch(self, masks: Tensor, features: Tensor, size: Any) -> Tensor:
        self.logits.append(functional.interpolate(masks, size, mode="bilinear").flatten(2))
        self.features = features
        return self.logits[-1]


class _Mask2Former(_MaskFormer):
    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Any:
        watched = _Attention(self.model.panoptic_head)
        head = altered(self.model.panoptic_head, _forward_head=watched.traced)
        classes, masks = head.forward(self.model.extract_feat(images), [])
        return classes[-1], masks[-1], watched.features, *watched.logits[:-1]


@reference_mode()
def _trace(
    built: Built,
    segmenter: QuerySegmenter,
    image: NDArray[np.uint8],
    canvas: Canvas,
    score_threshold: float,
) -> MapsTrace:
    model, (tensor, (sample,)) = built.model, built.pipeline.prepare(image, canvas)
    features, seen = model.extract_feat(tensor), sample.clone()
    if not segmenter.image_sizes:
        seen.set_metainfo({"img_shape": canvas.size})
    asked = {"object_mask_thr": score_threshold, "instance_on": False, "semantic_on": False}
    fusion = model.panoptic_fusion_head
    fusion = altered(fusion, test_cfg={**fusion.test_cfg, **asked})

    @reference_mode()
    def run(blocked: Mapping[str, NDArray[Any]] | None = None) -> MapsTrace:
        watched = _Attention(model.panoptic_head, list((blocked or {}).values()))
        head = altered(model.panoptic_head, _forward_head=watched.own)
        classes, masks = head.forward(features, [seen])
        finished = altered(head, forward=lambda *_: (classes, masks)).predict(features, [seen])
        (found,) = fusion.predict(*finished, [sample], rescale=True)
        shown = (classes[-1], masks[-1], watched.features, *watched.logits)
        maps = {name: each.numpy() for name, each in zip(segmenter.maps, shown, strict=False)}
        return MapsTrace(tensor.numpy(), maps, as_segments(found["pan_results"], fusion), run)

    return run()
