"""From a checkpoint to a model, with the settings of upstream's evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from graphport.plugin import (
    Assumption,
    Check,
    Conversion,
    Model,
    Request,
    RequestError,
    Source,
    note,
)
from graphport_mmconfig import ConfigOptions
from graphport_torch import limited_network, load_weights, read_checkpoint
from graphport_vision import (
    Admission,
    Decoding,
    Detector,
    Level,
    MaskDecoding,
    Preprocess,
    Prompts,
    Selection,
    SizeRule,
)
from graphport_yolo_world._architecture import STRIDES, Architecture
from graphport_yolo_world._clip import TOWER, Clip, has_tower, merges, merges_licence
from graphport_yolo_world._config import Settings, read_settings
from graphport_yolo_world._deployed import Deployed
from graphport_yolo_world._network import YoloWorld
from graphport_yolo_world._options import AllOptions
from graphport_yolo_world._reference import Reference
from graphport_yolo_world._vocabulary import Vocabulary, choose_vocabulary

_FEATURES, _ENCODER, _MERGES = "texts/features.npy", "texts/encoder.onnx", "texts/merges.txt"


def load(source: Source, request: Request) -> Model:
    checkpoint = read_checkpoint(Path(source.text))
    config, options = request.read(ConfigOptions), request.read(AllOptions)
    settings = read_settings(checkpoint, config)
    architecture = _checked(settings.architecture, options, checkpoint.path.name)
    clip = Clip(checkpoint, architecture.text_width) if has_tower(checkpoint) else None
    vocabulary = choose_vocabulary(options, settings, checkpoint, clip, config.config)

    with limited_network(str(config.config or checkpoint.path.name)):
        network = YoloWorld(architecture).eval()
    # Reparameterizing leaves a prompt-tuned model's own prompts behind.
    unread = (TOWER, "embeddings", "adapter.") if architecture.contrast == "folded" else (TOWER,)
    weights = load_weights(network, checkpoint, ignore=lambda key: key.startswith(unread))
    checks = [Check(name="weights", status="passed", detail=weights)]
    if clip and clip.loaded:
        checks.append(Check(name="text tower", status="passed", detail=clip.loaded))

    texts = None
    if vocabulary.features is not None:
        texts = torch.from_numpy(vocabulary.features)[None]
    elif architecture.contrast != "folded":
        texts = network.embeddings.detach()[None]
    detector = _describe(settings, vocabulary, options.runtime_texts, bool(clip))
    names = detector.decoding.maps
    return Model(
        name=checkpoint.path.stem,
        task="detection",
        framework="torch",
        network=Deployed(network, None if options.runtime_texts else texts),
        outputs=names,
        description=detector.as_json(),
        reference=Reference(
            network=network,
            settings=settings,
            names=names,
            texts=texts,
            padding=vocabulary.padding,
            clip=clip,
        ),
        labels=vocabulary.names,
        files=(checkpoint.path, *filter(None, [config.config, *vocabulary.files])),
        assets=_assets(vocabulary, clip) if options.runtime_texts else {},
        checks=tuple(checks),
        assumptions=tuple(_assumptions(settings, options)),
    )


def _checked(architecture: Architecture, options: AllOptions, name: str) -> Architecture:
    needs_texts = architecture.block == "attention" or architecture.pooling
    if architecture.contrast == "folded" and needs_texts:
        raise RequestError(
            f"{name} has a reparameterized head, and a neck that still needs the texts.",
            "Convert the original checkpoint with --texts, which folds them in.",
        )
    if architecture.block != "efficient" and options.efficient_neck_silu:
        raise RequestError(
            f"--efficient-neck-silu does not apply: {name} has another neck.", "Leave it out."
        )
    return replace(architecture, efficient_silu=bool(options.efficient_neck_silu))


def _assumptions(settings: Settings, options: AllOptions) -> Iterator[Assumption]:
    if not settings.configured:
        yield Assumption(
            setting="pre-processing",
            value="RGB from 0 to 1, letterboxed, as in the official configs",
            fix="Give the model's config with --config.",
        )
    if settings.architecture.block == "efficient" and options.efficient_neck_silu is None:
        yield Assumption(
            setting="the efficient neck's activation",
            value="none, as upstream has had it since 9 May 2024",
            fix="Give --efficient-neck-silu for weights that were trained before that day, and "
            "--no-efficient-neck-silu for later ones.",
        )


def _describe(settings: Settings, vocabulary: Vocabulary, runtime: bool, tower: bool) -> Detector:
    architecture, test, rule = settings.architecture, settings.test, settings.normalisation
    masks = architecture.masks
    levels = tuple(
        Level(
            stride=stride,
            priors=((stride / 2, stride / 2, stride, stride),),
            scores=f"class_map_{stride}",
            boxes=f"box_map_{stride}",
            mask_coefficients=f"mask_map_{stride}" if masks else None,
        )
        for stride in STRIDES
    )
    admission = Admission(
        best_class_only=not test.multi_label,
        limit=test.nms_pre if test.nms_pre > 0 else None,
        drop_last_class=vocabulary.padding,
    )
    prompts = Prompts(
        width=architecture.text_width,
        padding=vocabulary.padding,
        features=_FEATURES,
        encoder=_ENCODER if tower else None,
        merges=_MERGES if tower else None,
    )
    return Detector(
        preprocess=Preprocess(
            size=settings.letterbox.size,
            resize="fit-down",
            shrinking_interpolation="area",
            placement="center",
            color_order="RGB" if rule.bgr_to_rgb else "BGR",
            pad_value=(settings.letterbox.pad.pad_val,) * 3,
            exif_orientation=settings.letterbox.upright,
            mean=rule.mean,
            std=rule.std,
        ),
        size_rule=SizeRule(multiple=STRIDES[-1]),
        decoding=Decoding(
            levels=levels,
            classes=len(vocabulary.names) + vocabulary.padding,
            varying_classes=runtime,
            bins=architecture.bins,
            masks=masks
            and MaskDecoding(coefficients=masks.coefficients, threshold=test.mask_thr_binary),
        ),
        selection=Selection(
            score_threshold=test.score_thr,
            admission=None if admission == Admission() else admission,
            iou_threshold=test.nms.iou_threshold,
            max_detections=test.max_per_img,
            clip_to_image=True,
        ),
        prompts=prompts if runtime else None,
    )


def _assets(
    vocabulary: Vocabulary, clip: Clip | None
) -> dict[str, Callable[[Path, Conversion], None]]:
    def write_features(path: Path, conversion: Conversion) -> None:
        np.save(path, np.asarray(vocabulary.features))

    def text_writer(read: Callable[[], str]) -> Callable[[Path, Conversion], None]:
        def write(path: Path, conversion: Conversion) -> None:
            path.write_bytes(read().encode())

        return write

    if clip is None:
        note(
            "The checkpoint has no text tower, so the bundle has no text encoder. "
            "It takes new prompts as --text-embeddings."
        )
        return {_FEATURES: write_features}
    return {
        _FEATURES: write_features,
        _ENCODER: clip.export,
        _MERGES: text_writer(merges),
        "texts/LICENSE.txt": text_writer(merges_licence),
    }
