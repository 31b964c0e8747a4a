"""mmpose's top-down models, which look at one box at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport.plugin import RequestError, note
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_openmmlab._pose.keypoints import keypoints_of
from graphport_openmmlab._pose.pipeline import PosePipeline
from graphport_openmmlab._pose.swaps import SWAPS
from graphport_torch import patched, reference_mode
from graphport_vision import SizeRule
from graphport_vision.pose import Codec, Poses, PoseTrace, TopDownPose, Warp

_HEATMAP_HEADS = ("HeatmapHead", "MSPNHead", "CPMHead")
_SIMCC_HEADS = ("SimCCHead", "RTMCCHead", "RTMWHead")
_HEATMAP_CODECS = ("MSRAHeatmap", "UDPHeatmap", "MegviiHeatmap")
_NO_FLIP = "model.test_cfg.flip_test=False in the config, or with --cfg-options"


class Maps(nn.Module):
    """The maps that the head decodes. With ``mirrored``, those of mmpose's flip test."""

    def __init__(
        self, model: Any, mirrored: Sequence[int] | None, shift: bool, kept: Sequence[int] | None
    ) -> None:
        super().__init__()
        self.model, self.mirrored, self.shift, self.kept = model, mirrored, shift, kept

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self.mirrored:
            images = torch.cat([images, images.flip(3)])
        given = self.model.head(self.model.extract_feat(images))
        # A list has a heatmap for each stage, and a tuple has SimCC's two axes.
        last = given[-1] if isinstance(given, list) else given
        maps = last if isinstance(last, tuple) else (last,)
        if self.mirrored:
            maps = tuple(self._mean(each, has_x=not axis) for axis, each in enumerate(maps))
        return tuple(_taken(each, 1, self.kept) if self.kept else each for each in maps)

    def _mean(self, both: Tensor, has_x: bool) -> Tensor:
        assert self.mirrored
        shape = [int(length) for length in both.shape[1:]]
        halves = both.reshape(2, -1, *shape)
        mirror = _taken(halves[1], 1, self.mirrored)
        if has_x:
            columns = list(reversed(range(shape[-1])))
            mirror = _taken(
                mirror, len(shape), columns[:1] + columns[:-1] if self.shift else columns
            )
        return (halves[0] + mirror) * 0.5


def _taken(maps: Tensor, axis: int, places: Sequence[int]) -> Tensor:
    return maps.index_select(axis, torch.tensor(places))


def describe_top_down(built: Built) -> Parts:
    model, settings = built.model, built.model.test_cfg
    head = getattr(model, "head", None)
    simcc = require_known(head, "predict", (*_HEATMAP_HEADS, *_SIMCC_HEADS)) in _SIMCC_HEADS
    require_known(head, "decode", ("BaseHead",))
    codec = _simcc_codec(model.head.decoder) if simcc else _heatmap_codec(model.head.decoder)
    pipeline = PosePipeline(built, ("GetBBoxCenterScale", "TopdownAffine"))
    count = model.head.out_channels
    keypoints = keypoints_of(built, count)
    flips = bool(settings.get("flip_test"))
    if flips:
        _check_flip_test(keypoints.mirrored, None if simcc else settings.get("flip_mode"))
    kept = _kept(settings.get("output_keypoint_indices"), count)
    shown = keypoints.only(kept) if kept else keypoints
    box_step, warp_step = pipeline.transforms
    description = TopDownPose(
        preprocess=pipeline.describe(),
        size_rule=SizeRule(fixed=True),
        warp=Warp(padding=box_step.padding, align_corners=warp_step.use_udp),
        codec=codec,
        skeleton=shown.skeleton,
        flip_test=flips,
    )
    shift = bool(settings.get("shift_heatmap")) and not simcc
    return Parts(
        task="pose",
        network=Maps(model, keypoints.mirrored if flips else None, shift, kept),
        outputs=codec.maps,
        description=description.as_json(),
        reference=partial(_predict, model, pipeline, codec.maps, keypoints.mirrored, kept),
        class_count=count,
        labels=shown.names,
        swaps=SWAPS,
    )


def _check_flip_test(mirrored: list[int] | None, mode: str | None) -> None:
    if mirrored is None:
        raise RequestError(
            "The config's flip test needs to know which keypoints a mirror swaps.",
            f"Give the test data set a metainfo with the model's keypoints, or set {_NO_FLIP}.",
        )
    if mode not in (None, "heatmap"):
        raise RequestError(f"flip_mode={mode!r} is not supported.", f"Set {_NO_FLIP}.")
    note(
        "The config has a flip test, so the network also runs on the mirrored input, which "
        f"doubles its work. To leave that out, set {_NO_FLIP}."
    )


def _kept(indices: Any, count: int) -> list[int] | None:
    if indices is None:
        return None
    if not (isinstance(indices, list | tuple) and indices and set(indices) <= set(range(count))):
        raise RequestError(
            f"model.test_cfg.output_keypoint_indices cannot be {indices}.",
            f"Give a list of numbers from 0 to {count - 1}.",
        )
    return list(indices)


def _heatmap_codec(decoder: Any) -> Codec:
    name = require_known(decoder, "decode", _HEATMAP_CODECS)
    if name == "MegviiHeatmap":
        return Codec(kind="megvii", cell=decoder.scale_factor.tolist(), blur=decoder.kernel_size)
    if name == "MSRAHeatmap" and not decoder.unbiased:
        return Codec(kind="quarter", cell=decoder.scale_factor.tolist())
    if name == "MSRAHeatmap":
        return Codec(kind="dark", cell=decoder.scale_factor.tolist(), blur=decoder.blur_kernel_size)
    if decoder.heatmap_type != "gaussian":
        raise RequestError(
            f"UDPHeatmap with heatmap_type={decoder.heatmap_type!r} is not supported.",
            "Use a model that was trained with heatmap_type='gaussian'.",
        )
    cell = np.divide(decoder.input_size, np.subtract(decoder.heatmap_size, 1))
    return Codec(kind="udp", cell=cell.tolist(), blur=decoder.blur_kernel_size)


def _simcc_codec(decoder: Any) -> Codec:
    require_known(decoder, "decode", ("SimCCLabel",))
    if decoder.use_dark:
        raise RequestError(
            "SimCCLabel with use_dark=True is not supported.",
            "Set model.head.decoder.use_dark=False in the config, or with "
            "--cfg-options. The weights stay the same.",
        )
    if decoder.decode_visibility:
        note("The keypoints get mmpose's keypoint_scores. Its keypoints_visible is left out.")
    return Codec(kind="simcc", cell=(1 / decoder.simcc_split_ratio,) * 2)


def _predict(
    model: Any,
    pipeline: PosePipeline,
    names: Sequence[str],
    mirrored: list[int] | None,
    kept: list[int] | None,
    image: NDArray[Any],
    box: NDArray[Any],
) -> PoseTrace:
    inputs, samples = pipeline.prepare(
        image, bbox=box[None], bbox_score=np.ones(1, np.float32), flip_indices=mirrored
    )
    decoded, decode = [], model.head.decode

    def record(maps: Any) -> Any:
        """``predict`` does not return the maps that it decodes."""
        decoded.append(maps)
        return decode(maps)

    with reference_mode(), patched(vars(model.head), {"decode": record}):
        (result,) = model(inputs, samples, mode="predict")
    given = decoded[-1]
    tensors = given if isinstance(given, tuple) else (given,)
    maps = {
        name: each.numpy()[:, kept or slice(None)]
        for name, each in zip(names, tensors, strict=True)
    }
    found = result.pred_instances
    poses = Poses(found.bboxes, found.bbox_scores, found.keypoints, found.keypoint_scores)
    return PoseTrace(inputs.numpy(), maps, poses)
