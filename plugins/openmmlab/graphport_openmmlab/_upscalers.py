"""mmagic's super-resolution models."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from graphport.plugin import RequestError, brief, scratch_folder
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_openmmlab._pipeline.steps import Step, kind_of, pipeline_of
from graphport_torch import altered, reference_mode
from graphport_vision import Canvas, Preprocess, SizeRule, Varying
from graphport_vision.super_resolution import Upscaler, UpscalerTrace

_TRAINING_ONLY = ("discriminator", "gan_loss", "perceptual_loss", "pixel_loss")
_SUPPORTED = (
    "The supported mmagic upscalers are SRCNN, SRResNet, SRGAN, ESRGAN, Real-ESRGAN, EDSR and RDN. "
    "A generator of your own needs custom_imports and --trust-config."
)
# Small, since verification runs at this size, and a pixel can cost 18 million multiplications.
_USUAL_SIZE = (64, 64)
_SMALLEST = 8


def adjust_settings(settings: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """Without the discriminator and the losses, some of which would download a VGG."""
    from mmagic.registry import MODELS

    for part in (settings, settings.get("generator")):
        name = kind_of(part) if isinstance(part, dict) else "A model without a generator"
        if name not in MODELS.module_dict:
            raise RequestError(f"{name} is not supported.", _SUPPORTED)
    kept = {key: value for key, value in settings.items() if key not in _TRAINING_ONLY}
    return {**kept, "pixel_loss": {"type": "L1Loss"}}  # the classes insist on one


def describe_upscaler(built: Built) -> Parts:
    model = built.model
    require_known(model, "forward", ("BaseEditModel",))
    require_known(model, "forward_inference", ("BaseEditModel",))
    require_known(model, "forward_tensor", ("BaseEditModel", "SRGAN", "RealESRGAN"))
    unread = [*(f"{part}." for part in _TRAINING_ONLY), "step_counter"]
    averaged = getattr(model, "is_use_ema", False)
    network = model.generator_ema if averaged else model.generator
    unread.append("generator." if averaged else "generator_ema.")
    if averaged:
        model.generator = None
    loading = _loading_step(built.config)
    scale = _scale_of(network)
    # Below four times, RRDB first folds squares of pixels into channels.
    folded = 4 // scale if type(network).__name__ == "RRDBNet" else 1
    psnr = _psnr_settings(built.config.get("test_evaluator") or built.config.get("val_evaluator"))
    description = Upscaler(
        preprocess=_preprocess(model.data_preprocessor, loading),
        size_rule=SizeRule(smallest=_SMALLEST, multiple=folded),
        scale=scale,
        unscored_border=psnr.get("crop_border", 0),
        scores_luma=bool(psnr.get("convert_to")),
    )
    return Parts(
        task="super-resolution",
        network=network,
        outputs=("upscaled",),
        description=description.as_json(),
        reference=partial(_predict, model, network, loading),
        class_count=0,
        labels=(),
        swaps={"mmagic.models.editors.esrgan.rrdb_net.RRDBNet": _folding_at_any_size},
        unread=tuple(unread),
    )


def _folding_at_any_size(rrdb: Any) -> torch.nn.Module:
    """Its own folding turns the size into Python numbers, which a trace takes for constants."""
    folded, rrdb.upscale_factor = 4 // rrdb.upscale_factor, 4
    return torch.nn.Sequential(*[torch.nn.PixelUnshuffle(folded)] * (folded > 1), rrdb)


def _loading_step(config: Mapping[str, Any]) -> Step:
    """The step that reads the small image, if the pipeline does nothing else to it."""
    loaders = config.get("test_dataloader") or config.get("val_dataloader")
    first = loaders[0] if isinstance(loaders, list | tuple) else loaders
    steps = pipeline_of({**config, "test_dataloader": first}) or ()
    others = [
        kind_of(step) for step in steps if kind_of(step) not in ("LoadImageFromFile", "PackInputs")
    ]
    loading = next((step for step in steps if step.get("key") == "img"), None)
    if others or loading is None:
        raise RequestError(
            f"The test pipeline's step {others[0]} is not supported."
            if others
            else "The config has no test pipeline that loads the small image.",
            "Give one of LoadImageFromFile, with key='img', and PackInputs.",
        )
    if loading.get("color_type", "color") != "color" or loading.get("to_y_channel"):
        raise RequestError(
            "The test pipeline does not load images in colour.", "Only colour images are supported."
        )
    order = loading.get("channel_order", "bgr")
    return {"type": "LoadImageFromFile", "key": "img", "channel_order": order}


def _preprocess(source: Any, loading: Step) -> Preprocess:
    if type(source).__name__ != "DataPreprocessor" or source.pad_size_divisor != 1:
        raise RequestError(
            "The model's data preprocessor is not supported.",
            "Use mmagic's DataPreprocessor, without pad_size_divisor.",
        )
    mean, std = (
        np.broadcast_to(getattr(source, name, torch.tensor(neutral)).flatten(), 3).tolist()
        for name, neutral in (("mean", 0.0), ("std", 1.0))
    )
    return Preprocess(
        size=_USUAL_SIZE,
        varying=Varying(limits=None),
        resize="fit",
        color_order=(source.output_channel_order or loading["channel_order"]).upper(),
        mean=mean,
        std=std,
    )


def _scale_of(network: Any) -> int:
    name, side = type(network).__name__, 2 * _SMALLEST
    try:
        with torch.no_grad():
            shape = tuple(network(torch.zeros(1, 3, side, side)).shape)
    except Exception as error:
        raise RequestError(f"{name} takes no colour image. {brief(error)}", _SUPPORTED) from error
    scale = int(shape[-1]) // side
    if not scale or shape != (1, 3, side * scale, side * scale):
        raise RequestError(
            f"{name} makes {list(shape)} of an image of {side}x{side}, which is not supported.",
            "An upscaler gives three colours, at a whole multiple of the size.",
        )
    return scale


def _psnr_settings(evaluator: Any) -> Mapping[str, Any]:
    """Those of the first test set. Evaluators come alone, in lists, and inside each other."""
    if isinstance(evaluator, list | tuple):
        return next(filter(None, map(_psnr_settings, evaluator)), {})
    if not isinstance(evaluator, dict):
        return {}
    return evaluator if kind_of(evaluator) == "PSNR" else _psnr_settings(evaluator.get("metrics"))


def _predict(
    model: Any, network: Any, loading: Step, image: NDArray[Any], canvas: Canvas
) -> UpscalerTrace:
    from mmengine.dataset import Compose
    from mmengine.registry import DefaultScope

    margins = [(0, room - side) for room, side in zip((*canvas.size, 3), image.shape, strict=True)]
    with scratch_folder() as folder, DefaultScope.overwrite_default_scope("mmagic"):
        file = folder / "image.png"  # the step that orders the colours reads only files
        file.write_bytes(cv2.imencode(".png", np.pad(image, margins, mode="edge"))[1].tobytes())
        packed = Compose([loading, {"type": "PackInputs"}])({"img_path": file})
    preprocessor = altered(model.data_preprocessor, data_keys=[])  # or it asks for a true image
    batch = preprocessor({key: [value] for key, value in packed.items()}, False)
    tensor, outputs = batch["inputs"].numpy().copy(), []
    with (
        network.register_forward_hook(lambda _, inputs, output: outputs.append(output.clone())),
        reference_mode(),
    ):
        (result,) = model(**batch, mode="predict")
    return UpscalerTrace(tensor, outputs[0].numpy(), result.output.pred_img[None].numpy())
