"""What a model is to look for: from the options, the config and the checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from graphport.plugin import RequestError, depends_on, note
from graphport_torch import Checkpoint
from graphport_vision.prompts import (
    coco_classes,
    read_features,
    read_texts,
    require_one_each,
    unit_length,
)
from graphport_yolo_world._clip import Clip
from graphport_yolo_world._config import Settings
from graphport_yolo_world._options import AllOptions

_PADDING = " "
#: Those of Objects365 and of LVIS.
_PRETRAINING_CLASSES = (365, 1203)


@dataclass(frozen=True)
class Vocabulary:
    names: tuple[str, ...]
    #: A row for each name, and then the padding prompt's. None if the weights hold the prompts.
    features: NDArray[np.float32] | None = None
    padding: bool = False
    files: tuple[Path | None, ...] = ()


def choose_vocabulary(
    options: AllOptions,
    settings: Settings,
    checkpoint: Checkpoint,
    clip: Clip | None,
    config: Path | None,
) -> Vocabulary:
    if settings.architecture.own_prompts:
        return _of_the_weights(options, settings, checkpoint)
    if options.class_names is not None:
        raise RequestError(
            "--class-names is for models whose prompts are in their weights, and "
            f"{checkpoint.path.name} takes texts.",
            "Give them with --texts.",
        )
    texts = None if options.texts is None else read_texts(options.texts)
    listed_in = texts.file if texts else None
    padding = options.add_padding or bool(texts and texts.padded)
    if texts and texts.padded:
        note("The blank entry at the end of the texts serves as the padding prompt.")

    def encoded(names: tuple[str, ...], what: str, fix: str) -> NDArray[np.float32]:
        if clip is None:
            raise RequestError(f"{checkpoint.path.name} has no text tower to encode {what}.", fix)
        return clip.encode(names)

    path = options.text_embeddings or _configured_embeddings(settings, config)
    if path is None:
        names = texts.names if texts else _default_texts(settings, checkpoint)
        features = encoded(
            names + (_PADDING,) * padding,
            "texts with",
            "Give their features with --text-embeddings, or a checkpoint that has its tower.",
        )
        return Vocabulary(names, features, padding, (listed_in,))

    features = read_features(path, settings.architecture.text_width)
    if not settings.simple:  # a detector with no tower is trained on its embeddings as they are
        features = unit_length(features, path)
    if texts:
        require_one_each(texts, len(features), str(path))
    # Features from elsewhere need not be those of the classes that it was trained on.
    own = () if options.text_embeddings else _own_names(settings, checkpoint)
    names = texts.names if texts else _default_names(len(features), own, "--texts")
    if padding and len(features) == len(names):
        blank = encoded(
            (_PADDING,),
            "the padding prompt with",
            "Add its features as the last row, and a blank entry at the end of a JSON --texts.",
        )
        features = np.concatenate([features, blank])
    return Vocabulary(names, features, padding, (listed_in, path))


def _of_the_weights(options: AllOptions, settings: Settings, checkpoint: Checkpoint) -> Vocabulary:
    count, name = settings.architecture.own_prompts, checkpoint.path.name
    kind = "reparameterized" if settings.architecture.contrast == "folded" else "prompt-tuned"
    for given, what in (
        (options.texts is not None, "texts"),
        (options.text_embeddings, "text embeddings"),
        (options.add_padding, "padding prompt"),
        (options.runtime_texts, "texts at run time"),
    ):
        if given:
            raise RequestError(
                f"{name} is {kind}: its {count} prompts are already in its weights, "
                f"so it takes no {what}.",
                "Name its prompts with --class-names, or convert a pretrained checkpoint for "
                "others.",
            )
    if options.class_names is None:
        return Vocabulary(_default_names(count, _own_names(settings, checkpoint), "--class-names"))
    texts = read_texts(options.class_names)
    require_one_each(texts, count, name)
    return Vocabulary(texts.names, None, texts.padded, (texts.file,))


def _own_names(settings: Settings, checkpoint: Checkpoint) -> tuple[str, ...]:
    dataset = checkpoint.meta.get("dataset_meta")
    recorded = dataset.get("classes") if isinstance(dataset, Mapping) else None
    return tuple(map(str, recorded)) if isinstance(recorded, list | tuple) else settings.classes


def _default_texts(settings: Settings, checkpoint: Checkpoint) -> tuple[str, ...]:
    """The pretrained models are for any prompts, and record a large data set's classes."""
    own = _own_names(settings, checkpoint)
    return own if own and len(own) not in _PRETRAINING_CLASSES else coco_classes()


def _default_names(count: int, own: tuple[str, ...], flag: str) -> tuple[str, ...]:
    if len(own) == count:
        return own
    note(f"The {count} prompts have no names, so their numbers are used. Name them with {flag}.")
    return tuple(map(str, range(count)))


def _configured_embeddings(settings: Settings, config: Path | None) -> Path | None:
    """Upstream finds the file from the root of its repository, which is above the config."""
    if not (settings.simple and settings.embedding_path):
        return None
    folders = [Path(), *(config.absolute().parents if config else ())]
    for path in (folder / settings.embedding_path for folder in folders):
        depends_on(path)
        if path.is_file():
            note(f"The prompts are the config's embeddings, {path}. Texts only name them.")
            return path
    raise RequestError(
        f"The checkpoint holds no prompts, and the config's {settings.embedding_path} is missing.",
        "Give that file with --text-embeddings.",
    )
