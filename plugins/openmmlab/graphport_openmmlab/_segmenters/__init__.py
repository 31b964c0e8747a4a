"""mmseg's semantic segmenters."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from graphport.plugin import RequestError
from graphport_openmmlab._parts import Built, Parts, defined_in
from graphport_openmmlab._pipeline.steps import test_dataset
from graphport_openmmlab._segmenters.networks import (
    Refining,
    SlidingWindows,
    WholeImage,
    recorded_choices,
)
from graphport_openmmlab._stack import import_codebase
from graphport_torch import reference_mode
from graphport_vision import Canvas, Segmenter, SegmenterTrace, SizeRule

# What happens around the network. The graph and the task do it as mmseg's own classes do.
_STEPS = ("predict", "inference", "whole_inference", "slide_inference", "postprocess_result")
# These compute with the input's size in Python, so a trace holds for one size only.
_SIZE_BOUND = frozenset({"AdaptivePadding", "ISAHead", "PSAHead", "PointHead"})


def describe_segmenter(built: Built) -> Parts:
    model = built.model
    _require_usual_steps(model)
    threshold = model.decode_head.threshold if model.out_channels == 1 else None
    windows = _windows(model.test_cfg)
    rule = (
        SizeRule(smallest=max(windows[0]))
        if windows
        else _size_rule(model, built.pipeline.size_rule)
    )
    size = tuple(
        math.ceil(max(side, rule.smallest) / rule.multiple) * rule.multiple
        for side in built.pipeline.preprocess.size
    )
    description = Segmenter(
        preprocess=built.pipeline.preprocess.model_copy(update={"size": size}),
        size_rule=rule,
        align_corners=model.align_corners,
        threshold=threshold,
        reduce_zero_label=_reduces_zero_label(built.config),
        refinements=_refinements(model, sliding=bool(windows)),
        windows=windows and {"size": windows[0], "stride": windows[1]},
    )
    whole = Refining if description.refinements else WholeImage
    return Parts(
        task="segmentation",
        network=SlidingWindows(model, *windows) if windows else whole(model),
        outputs=("logits", *description.inner_outputs),
        description=description.as_json(),
        reference=partial(_predict, built, description.inner_outputs),
        class_count=max(model.out_channels, 2),
    )


def _require_usual_steps(model: Any) -> None:
    name, stock = type(model).__name__, import_codebase("mmseg").models.EncoderDecoder
    supported = "EncoderDecoder and CascadeEncoderDecoder are supported"
    if not isinstance(model, stock):
        raise RequestError(f"{name} is not a segmenter that can be converted.", f"{supported}.")
    if changed := [s for s in _STEPS if defined_in(type(model), s) is not defined_in(stock, s)]:
        raise RequestError(
            f"{name} has its own {' and '.join(changed)}, which the export would not follow.",
            f"{supported}, and subclasses that change only extract_feat or encode_decode.",
        )


def _windows(test_cfg: Any) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """The size and the stride of the sliding window, if there is one."""
    mode = (test_cfg or {}).get("mode")
    if mode == "whole":
        return None
    if mode == "slide":
        crop, stride = (np.ravel(test_cfg.get(key, ())).tolist() for key in ("crop_size", "stride"))
        if len(crop) == len(stride) == 2 and all(
            0 < s <= c for s, c in zip(stride, crop, strict=True)
        ):
            return (crop[0], crop[1]), (stride[0], stride[1])
    raise RequestError(
        f"mmseg cannot predict with model.test_cfg = {test_cfg}.",
        "Set model.test_cfg.mode=whole in the config, or with --cfg-options. For mode=slide, "
        "crop_size and stride are pairs, and the stride is no larger than the crop.",
    )


def _refinements(model: Any, *, sliding: bool) -> int:
    heads = model.decode_head
    last = heads[-1] if isinstance(heads, nn.ModuleList) else heads
    if "PointHead" not in _kinds(last):
        return 0
    if sliding:
        raise RequestError(
            "PointRend's choice of points cannot be verified in sliding windows.",
            "Set model.test_cfg.mode=whole in the config, or with --cfg-options.",
        )
    return int(model.test_cfg.subdivision_steps)


def _kinds(model: Any) -> set[str]:
    return {cls.__name__ for module in model.modules() for cls in type(module).__mro__}


def _size_rule(model: Any, rule: SizeRule) -> SizeRule:
    kinds, multiple = _kinds(model), rule.multiple
    if "UNet" in kinds:
        stages = zip(model.backbone.strides[1:], model.backbone.downsamples, strict=True)
        multiple = math.lcm(multiple, 2 ** sum(stride == 2 or pools for stride, pools in stages))
    return rule.model_copy(update={"multiple": multiple, "one_size": bool(kinds & _SIZE_BOUND)})


def _reduces_zero_label(config: Mapping[str, Any]) -> bool:
    """The transform that loads labels decides, then the dataset's settings, then its class."""
    dataset = test_dataset(config)
    for settings in (*dataset.get("pipeline", ()), dataset):
        if settings.get("reduce_zero_label") is not None:
            return bool(settings["reduce_zero_label"])
    kind = getattr(import_codebase("mmseg").datasets, str(dataset.get("type")), None)
    default = kind and inspect.signature(kind).parameters.get("reduce_zero_label")
    return bool(default and default.default is True)


def _predict(
    built: Built, inner_names: tuple[str, ...], image: NDArray[Any], canvas: Canvas
) -> SegmenterTrace:
    inputs, samples = built.pipeline.prepare(image, canvas)
    recorder: Any = recorded_choices(built.model) if inner_names else nullcontext([])
    with reference_mode(), recorder as inner:
        # The two halves of ``predict``, which keeps to itself the scores between them.
        scores = built.model.inference(inputs, [sample.metainfo for sample in samples])
        (result,) = built.model.postprocess_result(scores, samples)
    return SegmenterTrace(
        inputs.numpy(),
        scores.numpy(),
        result.pred_sem_seg.data[0].int().numpy(),
        {name: tensor.numpy() for name, tensor in zip(inner_names, inner, strict=True)},
    )
