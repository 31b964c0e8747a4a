"""Checking a model's config before a codebase gets to act on it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphport.plugin import RequestError, UnavailableError, brief, depends_on
from graphport_openmmlab._stack import CODEBASES

_SCOPES = {*CODEBASES, "mmengine", "mmcv"}
# Registered classes and arguments through which a config's text would be evaluated.
_EVALUATING = {"CameraMotionCompensation", "DWPoseDistiller", "trust_remote_code"}
# Each names weights to fetch or read, which the checkpoint would replace anyway.
_INITIAL_WEIGHTS = {"init_cfg", "pretrained", "checkpoint_path"}
_TRAINING_ONLY = {"batch_augments", "batch_augments_cfg"}


def codebase_of(config: Mapping[str, Any], origin: str) -> str:
    model = config.get("model")
    if not isinstance(model, dict) or "type" not in model:
        raise RequestError(f"{origin} has no model.", "Give the model's config with --config.")
    if "data" in config and "test_dataloader" not in config:
        raise RequestError(
            f"{origin} is from an older generation of OpenMMLab (mmdet 2.x, mmcls, mmseg 0.x).",
            "Give the same model's config of the current generation with --config.",
        )
    scope = config.get("default_scope") or model.get("_scope_")
    if scope is None:
        is_yolo = "head_module" in (model.get("bbox_head") or {})
        by_part = (
            "mmseg" if "decode_head" in model else "mmpretrain" if "head" in model else "mmdet"
        )
        scope = "mmyolo" if is_yolo else by_part
    if scope not in CODEBASES:
        raise RequestError(
            f"{origin} is for {scope}, which this loader does not cover.",
            f"It covers {', '.join(CODEBASES)}.",
        )
    return str(scope)


def for_inference(value: Any) -> Any:
    """A copy without what only training reads, so that building downloads nothing."""
    if isinstance(value, list | tuple):
        return type(value)(map(for_inference, value))
    if not isinstance(value, dict):
        return value
    kept = {key: for_inference(each) for key, each in value.items() if key not in _TRAINING_ONLY}
    # Not removed, since some classes would then use a default that downloads.
    return {
        key: (False if each is True else None) if key in _INITIAL_WEIGHTS else each
        for key, each in kept.items()
    }


def scopes_in(part: Any) -> set[str]:
    """The codebases whose classes a part of a config names."""
    names = {text.partition(".")[0] for key, text in _strings(part) if key in ("type", "_scope_")}
    return names & set(CODEBASES)


def refuse_code(part: Any, origin: str) -> None:
    """mmengine imports and calls whatever a ``type`` names, so only registered names may pass."""
    for key, text in _strings(part):
        scope, _, name = text.rpartition(".")
        unsafe = key in _EVALUATING
        if key == "_scope_":
            unsafe = text not in _SCOPES
        elif key == "type":
            is_module = (
                name.isidentifier() and not scope and (name in sys.modules or find_spec(name))
            )
            foreign = scope not in ("", *_SCOPES) or not name.replace("-", "_").isidentifier()
            unsafe = bool(is_module) or foreign or name in _EVALUATING
        if unsafe:
            raise RequestError(
                f"{origin} has {key}={text!r}, which would run code from outside the codebase.",
                "If you trust the config, add --trust-config.",
            )


def import_custom(
    config: Mapping[str, Any], origin: str, folder: Path | None, *, trusted: bool
) -> None:
    """``custom_imports`` and the modules of the model's own classes.

    They are looked for in the current folder and beside the config too.
    """
    settings = config.get("custom_imports") or {}
    wanted = (settings.get("imports") if isinstance(settings, dict) else settings) or []
    names = [wanted] if isinstance(wanted, str) else list(map(str, wanted))
    if trusted:
        types = (text for key, text in _strings(for_inference(config["model"])) if key == "type")
        names += sorted({text.rpartition(".")[0] for text in types} - {"", *_SCOPES})
    for name in names:
        if name in CODEBASES or name in {f"{codebase}.models" for codebase in CODEBASES}:
            continue  # imported when the model names it
        if not trusted:
            raise RequestError(
                f"{origin} asks to import {name} (custom_imports), which runs that module's code.",
                "If you trust it, add --trust-config.",
            )
        depends_on(None)
        places = [str(place) for place in (Path.cwd(), folder) if place]
        sys.path.extend(place for place in places if place not in sys.path)
        try:
            importlib.import_module(name)
        except ImportError as error:
            if not (isinstance(settings, dict) and settings.get("allow_failed_imports")):
                raise UnavailableError(
                    f"{name}, which {origin} needs, cannot be imported. {brief(error)}",
                    "Run from the folder that holds it, or put that folder on PYTHONPATH.",
                ) from error


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each plain value as text, with the key that it stands under."""
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _strings(inner, str(inner_key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner, key)
    elif value:
        yield key, str(value)
