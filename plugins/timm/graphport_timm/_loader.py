"""A timm classifier, with its own pre-processing and class names."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
from numpy.typing import NDArray
from PIL import Image

from graphport.plugin import (
    Assumption,
    Check,
    Model,
    Request,
    RequestError,
    Source,
    brief,
    note,
    read_json,
)
from graphport_timm._source import is_timms_own, model_files
from graphport_torch import limited_network, load_weights, read_checkpoint, reference_mode
from graphport_vision import Canvas, Classifier, ClassifierTrace, Preprocess, SizeRule

_RESIZE = {"center": "cover", "squash": "stretch", "border": "fit"}
_INTERPOLATION = {name: name for name in ("nearest", "bilinear", "bicubic", "lanczos")} | {
    "box": "area"
}
# With these a config could have timm read other files, or load weights without our checks.
_NOT_ARCHITECTURE = ("pretrained", "checkpoint_path", "cache_dir")


def load(source: Source, request: Request) -> Model:
    config_file, weights_file = model_files(source)
    config = read_json(config_file)
    # The oldest configs have no pretrained_cfg, and hold its keys at the top.
    settings = {**config.get("pretrained_cfg", config), **config}
    with limited_network(str(config_file)):
        network = _build(settings, config_file)
    loaded = load_weights(
        network, read_checkpoint(weights_file), ignore=partial(_is_derived, network), advise=_advise
    )
    data = timm.data.resolve_data_config(pretrained_cfg=settings)
    classifier = Classifier(
        preprocess=_preprocess(data, config_file),
        size_rule=SizeRule(fixed=bool(settings.get("fixed_input_size"))),
        **Classifier.for_module(network.num_classes)[0],
    )
    return Model(
        name=source.path.resolve().name
        if source.path
        else source.text.replace(":", "/").split("/")[-1],
        task="classification",
        framework="torch",
        network=network,
        outputs=("logits",),
        description=classifier.as_json(),
        reference=partial(_predict, network, data),
        labels=_labels(settings, network.num_classes, is_timms_own(config_file)),
        assumptions=() if {"mean", "std"} <= settings.keys() else (_guess(data),),
        files=(weights_file, config_file),
        checks=(Check(name="weights", status="passed", detail=loaded),),
    )


def _build(settings: Mapping[str, Any], origin: Path) -> Any:
    name = str(settings["architecture"])
    if ":" in name or not timm.is_model(name):
        raise RequestError(
            f"timm {timm.__version__} has no architecture {name!r}.",
            f"Upgrade timm, or check {origin}.",
        )
    arguments = {key: settings[key] for key in ("num_classes", "global_pool") if key in settings}
    if name == "fbnetc_100":  # timm sets this only when it loads the weights itself
        arguments["bn_eps"] = 1e-3
    if (channels := settings.get("input_size", [3])[0]) != 3:
        arguments["in_chans"] = channels
    arguments |= settings.get("model_args") or {}
    if refused := [key for key in arguments if key.startswith(_NOT_ARCHITECTURE)]:
        raise RequestError(
            f"{origin} sets model_args.{refused[0]}, which is no part of a network.", "Remove it."
        )
    try:
        network = timm.create_model(name, pretrained=False, exportable=True, **arguments)
    except Exception as error:
        raise RequestError(
            f"timm cannot build the network of {origin}. {brief(error)}", "Check its model_args."
        ) from error
    if not network.num_classes:
        raise RequestError(
            f"This {name} has no classifier: it gives features.", "Choose a model with classes."
        )
    return network.eval()


def _is_derived(network: Any, key: str) -> bool:
    """Tables that older releases stored, and that the network now computes for itself."""
    return key in dict(network.named_buffers()) or key.endswith(".attn_mask")


def _advise(key: str, stored: tuple[int, ...], built: tuple[int, ...]) -> str | None:
    if stored[1:] != built[1:] or not any(part in key for part in ("fc", "head", "classifier")):
        return None
    return f"If the weights have {stored[0]} classes, set num_classes to that in config.json."


def _preprocess(data: Mapping[str, Any], origin: Path) -> Preprocess:
    channels, height, width = data["input_size"]
    for what, value, known in (
        ("channel count", channels, [1, 3]),
        ("crop_mode", data["crop_mode"], _RESIZE),
        ("interpolation", data["interpolation"], _INTERPOLATION),
    ):
        if value not in known:
            raise RequestError(
                f"{origin} has the {what} {value!r}, which graphport cannot reproduce.",
                f"It knows: {', '.join(map(str, known))}.",
            )
    mean, std = (np.broadcast_to(data[key], 3) * 255.0 for key in ("mean", "std"))
    rule = {
        "size": (height, width),
        "resize": _RESIZE[data["crop_mode"]],
        "crop_fraction": data["crop_pct"],
        "library": "pillow",
        "interpolation": _INTERPOLATION[data["interpolation"]],
        "placement": "center",
        "color_order": "RGB" if channels == 3 else "grey",
        "pad_value": [
            round(value) if data["crop_mode"] == "border" else 0 for value in mean.tolist()
        ],
        "mean": mean.round(9).tolist(),
        "std": std.round(9).tolist(),
    }
    return Preprocess.model_validate(rule)


def _guess(data: Mapping[str, Any]) -> Assumption:
    return Assumption(
        setting="normalisation",
        value=f"mean {data['mean']}, std {data['std']}",
        fix="Put mean and std into the pretrained_cfg of config.json.",
    )


def _labels(settings: Mapping[str, Any], count: int, official: bool) -> tuple[str, ...]:
    names = settings.get("label_names") or settings.get("labels")
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(count)]
    if names:
        if len(names) != count:
            raise RequestError(
                f"config.json names {len(names)} classes, and the model has {count}.",
                "Correct label_names.",
            )
        described = settings.get("label_descriptions") or {}
        return tuple(str(described.get(str(name), name)) for name in names)
    # A fine-tuned model keeps its tag, and may have a thousand classes of its own.
    if official and (subset := timm.data.infer_imagenet_subset({"num_classes": count})):
        # A description lists synonyms, of which the first is the usual name.
        return tuple(
            text.split(",")[0] for text in timm.data.ImageNetInfo(subset).label_descriptions()
        )
    note(
        "The model does not name its classes, so their numbers are used as names. Give names "
        "with --labels."
    )
    return tuple(map(str, range(count)))


def _predict(
    network: Any, data: Mapping[str, Any], image: NDArray[np.uint8], canvas: Canvas
) -> ClassifierTrace:
    """timm's own transform and forward pass."""
    channels = data["input_size"][0]
    transform = timm.data.create_transform(**{**data, "input_size": (channels, *canvas.size)})
    picture = Image.fromarray(np.ascontiguousarray(image[..., ::-1]))
    tensor = transform(picture.convert("RGB" if channels == 3 else "L"))[None]
    with reference_mode():
        logits = network(tensor)
    scores = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
    return ClassifierTrace(tensor.numpy(), logits.numpy(), scores.numpy())
