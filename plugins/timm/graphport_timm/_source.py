"""Recognising a timm model, and finding its two files on the hub or in a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

from graphport.plugin import RequestError, Source, UnavailableError, brief, read_json

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")
_NO_TELEMETRY = "HF_HUB_DISABLE_TELEMETRY"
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
    find = _in_folder(source.path) if source.path else _on_hub(source.text)
    config = find("config.json")
    content = read_json(config) if config else None
    if config is None or not isinstance(content, dict) or "architecture" not in content:
        raise RequestError(
            f"{source.text} is not a timm model: it has no config.json that names an architecture.",
            "Give a model that timm saved, such as timm/resnet18.a1_in1k.",
        )
    weights = _first_at_hand(find)
    if weights is None:
        raise RequestError(
            f"{source.text} has no weights.",
            f"The weights file must have one of these names: {', '.join(_WEIGHT_FILES)}.",
        )
    return config, weights


def _first_at_hand(find: Callable[[str], Path | None]) -> Path | None:
    """Offline, a file that is not in the cache may be one that the repository does not have."""
    unreachable = None
    for name in _WEIGHT_FILES:
        try:
            if found := find(name):
                return found
        except UnavailableError as error:
            unreachable = unreachable or error
    if unreachable:
        raise unreachable
    return None


def _in_folder(folder: Path) -> Callable[[str], Path | None]:
    return lambda name: folder / name if (folder / name).is_file() else None


def _on_hub(text: str) -> Callable[[str], Path | None]:
    from huggingface_hub import constants, errors, hf_hub_download

    from graphport_torch import patched

    prefixed = _PREFIXED.fullmatch(text)
    name = prefixed[2] if prefixed else text
    repository, _, revision = (name if "/" in name else _repository_of(name)).partition("@")

    def download(file: str) -> Path | None:
        try:
            # The hub's client reads the constant, and its compiled downloader the variable.
            with (
                patched(vars(constants), {_NO_TELEMETRY: True}),
                patched(os.environ, {_NO_TELEMETRY: "1"}),
            ):
                return Path(hf_hub_download(repository, file, revision=revision or None))
        except errors.LocalEntryNotFoundError as error:
            raise UnavailableError(
                f"{repository} could not be fetched from the Hugging Face hub, "
                "and is not in its cache.",
                "Check the name and the connection, or give a folder with config.json and the "
                "weights.",
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
            errors.HFValidationError,
        ) as error:
            raise RequestError(
                f"The Hugging Face hub has no model {name} that you may read.",
                "Check the name. For a private or gated model, log in with `hf auth login`.",
            ) from error
        except errors.HfHubHTTPError as error:
            raise UnavailableError(
                f"The hub refused {repository}. {brief(error)}", "Try again later."
            ) from error

    return download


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
