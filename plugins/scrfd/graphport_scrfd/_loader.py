"""From a checkpoint to a model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from graphport.plugin import (
    Assumption,
    Check,
    Model,
    Request,
    RequestError,
    Source,
    ValidationSet,
    note,
)
from graphport_mmconfig import ConfigOptions, flattened, require_agreement, select_config
from graphport_scrfd._architecture import Head, read_architecture
from graphport_scrfd._description import Normalisation, describe, read_normalisation, usual_labels
from graphport_scrfd._infer import GIVE_CONFIG, infer_config
from graphport_scrfd._network import Renormalised, Scrfd
from graphport_scrfd._options import ClientOptions
from graphport_scrfd._reference import Reference
from graphport_torch import Checkpoint, limited_network, load_weights, read_checkpoint

_TRAINING_BASES = ("default_runtime.py", "schedule_")


def load(source: Source, request: Request) -> Model:
    checkpoint = read_checkpoint(Path(source.text))
    options = request.read(ConfigOptions)
    name = checkpoint.path.name
    origin = str(options.config or f"the config in {name}")
    config = select_config(
        options, checkpoint.config_text, name=origin, missing_base=_training_base
    )
    assumptions = []
    if config is None:
        if options.trust_config:
            raise RequestError(
                f"--trust-config does not apply: {name} has no config.", "Leave it out."
            )
        config, guess = infer_config(checkpoint.shapes, name)
        origin, assumptions = f"the layout of {name}", [guess]
    architecture = read_architecture(config, origin)
    trained_with = require_agreement(options, config, checkpoint.config_text, _trained_settings)
    head = architecture.bbox_head
    with limited_network(origin):
        network = Scrfd(architecture).eval()
    loaded = load_weights(network, checkpoint, ignore=_is_unread, advise=partial(_advise, head))
    _check_strides(network, head, origin)

    normalisation = read_normalisation(config, origin)
    if normalisation is None and trained_with:
        normalisation = read_normalisation(trained_with, f"the config in {name}")
    if normalisation is None:
        normalisation = Normalisation()
        guess = Assumption(setting="normalisation", value=str(normalisation), fix=GIVE_CONFIG)
        assumptions.append(guess)
    fed = Normalisation() if request.read(ClientOptions).insightface_input else normalisation
    labels = _labels(checkpoint, head)
    detector = describe(
        head.anchor_generator.strides,
        head.anchor_generator.per_cell,
        labels,
        fed,
        keypoints=head.use_kps,
        sigmoid=head.sigmoid,
        bins=head.bins,
    )
    return Model(
        name=checkpoint.path.stem,
        task="detection",
        framework="torch",
        network=network if fed == normalisation else Renormalised(network, fed, normalisation),
        outputs=detector.decoding.maps,
        description=detector.as_json(),
        reference=Reference(network, head, detector.decoding.maps, normalisation, fed),
        labels=labels,
        files=(checkpoint.path, *filter(None, [options.config])),
        checks=(Check(name="weights", status="passed", detail=loaded),),
        assumptions=tuple(assumptions),
        validation_sets=_validation_sets(config),
    )


def _is_unread(key: str) -> bool:
    """Buffers that mmdet 3 adds. The normalisation is the config's."""
    return key.startswith("data_preprocessor.")


def _trained_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    stated = read_normalisation(config, "it")
    model = read_architecture(config, "it").model_dump(mode="json")
    del model["bbox_head"]["num_classes"]  # the weights' shapes settle that
    return flattened({"model": model, "img_norm_cfg": stated.model_dump() if stated else {}})


def _validation_sets(config: Mapping[str, Any]) -> tuple[ValidationSet, ...]:
    match config.get("data"):
        case {"val": {"img_prefix": str(folder)}} if folder:
            return (ValidationSet(Path(folder)),)
    return ()


def _training_base(base: str) -> Mapping[str, Any] | None:
    """A config that was copied out of its repository lacks bases that hold nothing we read."""
    if not PurePosixPath(base).name.startswith(_TRAINING_BASES):
        return None
    note(f"The config's base {base} is missing. It holds only training settings, and is left out.")
    return {}


def _advise(head: Head, key: str, stored: tuple[int, ...], built: tuple[int, ...]) -> str | None:
    anchors = head.anchor_generator.per_cell
    if ".stride_cls." not in key or stored[1:] != built[1:] or stored[0] % anchors:
        return None
    classes = stored[0] // anchors - (not head.sigmoid)
    return (
        f"The checkpoint has {classes} classes, and the config {head.num_classes}. Give its own "
        f"config, or --cfg-options model.bbox_head.num_classes={classes}."
    )


def _check_strides(network: Scrfd, head: Head, origin: str) -> None:
    """Wrong strides would put every box in the wrong place, on both sides of verification."""
    stated = head.anchor_generator.strides
    side = 2 * max(stated)
    with torch.no_grad():
        levels = network.neck(network.backbone(torch.zeros(1, 3, side, side)))
    actual = tuple(side // level.shape[-1] for level in levels)
    if actual != stated:
        raise RequestError(
            f"{origin} gives the head strides {stated}, and the network makes {actual}.",
            "Give this checkpoint's own config with --config.",
        )


def _labels(checkpoint: Checkpoint, head: Head) -> tuple[str, ...]:
    names = checkpoint.meta.get("CLASSES")
    names = [names] if isinstance(names, str) else names
    # Upstream's data set calls its one class "FG", for faces and for people.
    if isinstance(names, list | tuple) and len(names) == head.num_classes and list(names) != ["FG"]:
        return tuple(map(str, names))
    if head.num_classes > 1:
        note(
            "The checkpoint does not name its classes, so their numbers are used as names. Give "
            "names with --labels."
        )
        return tuple(map(str, range(head.num_classes)))
    return usual_labels(head.anchor_generator.strides, head.anchor_generator.per_cell)
