"""Recognising a timm model, and finding its two files on the hub or in a folder."""

from __future__ import annotations

import re
from difflib import get_close_matches
from pathlib import Path

from graphport.plugin import RequestError, Source, read_json
from graphport_torch.hub import ModelFiles

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")
_PREFIXED = re.compile(r"(timm|hf[-_]hub):(.+)")
_ON_THE_HUB = re.compile(r"timm/[\w.-]+")
# A bare name must look like one with its tag, so that a mistyped file name is not sought online.
_TAGGED = re.compile(r"[a-z0-9_]+\.[a-z0-9_]*in\d+k[a-z0-9_]*")


def is_model_name(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in (_PREFIXED, _ON_THE_HUB, _TAGGED))


def is_model_folder(path: Path) -> bool:
    if not (path / "config.json").is_file():
        return False
    config = read_json(path / "config.json")
    return isinstance(config, dict) and "architecture" in config


def is_timms_own(config: Path) -> bool:
    """Whether the file lies in the hub's cache of a repository of timm's authors."""
    return any(folder.name.startswith("models--timm--") for folder in config.absolute().parents)


def model_files(source: Source) -> tuple[Path, Path]:
    """The config and the weights, downloaded if need be."""
    files = ModelFiles(source.path or _name_on_hub(source.text))
    config = files.find("config.json")
    content = read_json(config) if config else None
    if config is None or not isinstance(content, dict) or "architecture" not in content:
        raise RequestError(
            f"{source.text} is not a timm model: it has no config.json that names an architecture.",
            "Give a model that timm saved, such as timm/resnet18.a1_in1k.",
        )
    weights = files.find(*_WEIGHT_FILES)
    if weights is None:
        raise RequestError(
            f"{source.text} has no weights.",
            f"The weights file must have one of these names: {', '.join(_WEIGHT_FILES)}.",
        )
    return config, weights


def _name_on_hub(text: str) -> str:
    prefixed = _PREFIXED.fullmatch(text)
    name = prefixed[2] if prefixed else text
    return name if "/" in name else _repository_of(name)


def _repository_of(name: str) -> str:
    """Where timm keeps the weights for one of its own names; with no tag, the default ones."""
    import timm

    try:
        settings = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # the architecture is known, and the tag is not
        settings = None
    if settings is None or not settings.hf_hub_id:
        near = get_close_matches(name, timm.list_pretrained(), n=3)
        raise RequestError(
            f"timm has no pretrained model {name!r}.",
            f"Did you mean {' or '.join(near)}?"
            if near
            else "timm.list_pretrained() gives the names.",
        )
    return str(settings.hf_hub_id)
