"""From a checkpoint or a model's name to a model, built by its own codebase."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from graphport.plugin import (
    Check,
    GraphportError,
    Model,
    Request,
    RequestError,
    Source,
    ValidationSet,
    brief,
    deferred,
)
from graphport_mmconfig import (
    ConfigOptions,
    read_config,
    require_agreement,
    select_config,
    with_registered_names,
)
from graphport_openmmlab import _config
from graphport_openmmlab._datasets import class_names, validation_sets
from graphport_openmmlab._index import fetch_model, is_model_name
from graphport_openmmlab._old_keys import with_current_keys
from graphport_openmmlab._options import ResizeOptions, ValidationOptions
from graphport_openmmlab._parts import Built, Parts
from graphport_openmmlab._stack import import_codebase
from graphport_openmmlab._stack.workarounds import keypoints_as_data
from graphport_openmmlab._swaps import exportable
from graphport_torch import Checkpoint, limited_network, load_weights, read_checkpoint

_DESCRIBE: dict[str, Callable[[Built], Parts]] = {
    "mmdet": deferred("graphport_openmmlab._detectors:describe_detector"),
    "mmyolo": deferred("graphport_openmmlab._detectors:describe_detector"),
    "mmpretrain": deferred("graphport_openmmlab._classifiers:describe_classifier"),
    "mmseg": deferred("graphport_openmmlab._segmenters:describe_segmenter"),
    "mmpose": deferred("graphport_openmmlab._pose:describe_pose"),
    "mmocr": deferred("graphport_openmmlab._text:describe_text"),
    "mmagic": deferred("graphport_openmmlab._upscalers:describe_upscaler"),
    "mmrotate": deferred("graphport_openmmlab._detectors:describe_detector"),
}
_PANOPTIC = deferred("graphport_openmmlab._panoptic:describe_panoptic")
_TRAINED_SETTINGS = deferred("graphport_openmmlab._trained_settings:trained_settings")
#: Gets a model's settings and the config's folder, and gives the settings to build it with.
_ADJUST: dict[str, Callable[[dict[str, Any], Path | None], dict[str, Any]]] = {
    "mmocr": deferred("graphport_openmmlab._text:adjust_settings"),
    "mmagic": deferred("graphport_openmmlab._upscalers:adjust_settings"),
}
#: Buffers of the data preprocessor, and the averaged copies that older trainers stored.
_NEVER_READ = ("data_preprocessor.", "ema_")


def load(source: Source, request: Request) -> Model:
    options = request.read(ConfigOptions)
    name, weights = Path(source.text).stem, Path(source.text)
    if source.path is None and is_model_name(source.text):
        stock_config, weights = fetch_model(source.text)
        name = source.text.partition(":")[2]
        as_indexed = not (options.config or options.cfg_options)  # its makers have paired the two
        ignoring = options.ignore_embedded_config or as_indexed
        changes = {"config": options.config or stock_config, "ignore_embedded_config": ignoring}
        options = options.model_copy(update=changes)
    other_data = _other_data(request)
    checkpoint = read_checkpoint(weights)
    try:
        model = _load(name, checkpoint, options, request)
    except RequestError as error:
        if trained_by := _older_generation(checkpoint):
            error.fix += (
                f"\nThe checkpoint is from {trained_by}, an older generation. It needs the current "
                "generation's config for that model."
            )
        raise
    return replace(model, validation_sets=other_data) if other_data else model


def _other_data(request: Request) -> tuple[ValidationSet, ...]:
    path = request.read(ValidationOptions).dataset_config
    if path is None:
        return ()
    if request.given.get("images"):
        raise RequestError("--dataset-config and --images each name the images.", "Give one.")
    config = read_config(path, trust=request.read(ConfigOptions).trust_config)
    sets = validation_sets(with_registered_names(config))
    absent = [p for each in sets for p in (each.folder, each.listing) if p and not p.exists()]
    if absent or not sets:
        raise RequestError(
            f"{path} names {absent[0]}, which does not exist."
            if absent
            else f"{path} has no val_dataloader with image files.",
            "Its paths start from the current folder. Or give a folder with --images.",
        )
    return sets


def _older_generation(checkpoint: Checkpoint) -> str | None:
    for codebase, major in (("mmdet", "2."), ("mmcls", "0."), ("mmseg", "0.")):
        version = str(checkpoint.meta.get(f"{codebase}_version"))
        if version.startswith(major):
            return f"{codebase} {major}x"
    return None


def _load(name: str, checkpoint: Checkpoint, options: ConfigOptions, request: Request) -> Model:
    weights = checkpoint.path
    origin = str(options.config or f"the config in {weights.name}")
    config = select_config(options, checkpoint.config_text, name=origin)
    if config is None:
        raise RequestError(
            f"{weights.name} holds no config.", "Give the model's config with --config."
        )

    codebase = _config.codebase_of(config, origin)
    with limited_network(origin):
        model = _build(config, codebase, origin, options)
    settings = partial(_TRAINED_SETTINGS, codebase)
    trained_with = require_agreement(options, config, checkpoint.config_text, settings)
    describe = _PANOPTIC if hasattr(model, "panoptic_fusion_head") else _DESCRIBE[codebase]
    parts = describe(Built(model, codebase, config, checkpoint.meta, request))
    if request.read(ResizeOptions).letterbox and (
        parts.task != "detection" or parts.description["decoding"]["masks"]
    ):
        raise RequestError("--letterbox is for detectors of plain boxes.", "Leave it out.")
    advise = partial(_advise, parts.class_count)
    unread = (*_NEVER_READ, *parts.unread)
    loaded = load_weights(
        model,
        with_current_keys(checkpoint, model),
        ignore=lambda key: key.startswith(unread),
        advise=advise,
    )
    model.eval()  # again, as some layers cache a table of their weights in it
    labels = parts.labels
    if labels is None:
        labels = class_names(checkpoint, config, trained_with, codebase, parts.class_count)
    return Model(
        name=name,
        task=parts.task,
        framework="torch",
        network=exportable(parts.network, parts.swaps, _opset(request)),
        outputs=parts.outputs,
        description=parts.description,
        reference=parts.reference,
        labels=labels,
        files=(weights, *filter(None, [options.config])),
        checks=(Check(name="weights", status="passed", detail=loaded),),
        validation_sets=validation_sets(config),
    )


def _opset(request: Request) -> int | None:
    asked = request.given.get("opset")
    return None if asked is None else int(asked)


def _build(config: Mapping[str, Any], codebase: str, origin: str, options: ConfigOptions) -> Any:
    settings = dict(config["model"])
    if "data_preprocessor" in config:  # mmpretrain keeps it at the top, and its runner moves it
        settings.setdefault("data_preprocessor", config["data_preprocessor"])
    settings = _config.for_inference(settings)
    if not options.trust_config:
        _config.refuse_code(settings, origin)
    for scope in sorted({codebase} | _config.scopes_in(settings)):
        import_codebase(scope)
    folder = options.config.resolve().parent if options.config else None
    _config.import_custom(config, origin, folder, trusted=options.trust_config)
    if codebase in _ADJUST:
        settings = _ADJUST[codebase](settings, folder)

    from mmengine import ConfigDict
    from mmengine.model import revert_sync_batchnorm
    from mmengine.registry import MODELS, DefaultScope

    try:
        scope = DefaultScope.overwrite_default_scope(codebase)
        with scope, keypoints_as_data(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of losses and initialisation, which go unused
            return revert_sync_batchnorm(MODELS.build(ConfigDict(settings))).eval()
    except (GraphportError, ImportError):
        raise
    except Exception as error:
        raise RequestError(
            f"{codebase} cannot build the model of {origin}. {brief(error)}",
            "Check the config. A class of your own needs custom_imports and --trust-config.",
        ) from error


def _advise(classes: int, key: str, stored: tuple[int, ...], built: tuple[int, ...]) -> str | None:
    """Read another class count from a last layer that has a group of outputs for each prior."""
    if "head" not in key or not built or stored[1:] != built[1:]:
        return None
    # Beside the classes a group may hold a background, or a box and its objectness.
    for others in (0, 1, 5):
        groups, left = divmod(built[0], classes + others)
        if not left and not stored[0] % groups and (count := stored[0] // groups - others) > 0:
            return (
                f"The checkpoint seems to have {count} classes, and the config has {classes}. Give "
                f"its own config, or set the head's num_classes={count} with --cfg-options."
            )
    return None
