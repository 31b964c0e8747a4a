"""Models by name: a codebase's model index, and a cache of the weights that it points to."""

from __future__ import annotations

import difflib
import hashlib
import math
import os
import re
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import chain, count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from platformdirs import user_cache_path

from graphport.plugin import (
    GraphportError,
    RequestError,
    UnavailableError,
    brief,
    install_line,
    scratch_folder,
    track,
)
from graphport_openmmlab._stack import CODEBASES
from graphport_torch import read_checkpoint

_TIMEOUT_SECONDS = 60
_MEGABYTE = 10**6
_BY_HAND = "get the file yourself, and convert it with --config."
_TRY_AGAIN = f"It was cut short, or a proxy has answered. Try again, or {_BY_HAND}"


def is_model_name(text: str) -> bool:
    """Whether the text has the form ``mmdet:NAME``."""
    codebase, _, name = text.partition(":")
    return codebase in CODEBASES and bool(name)


def fetch_model(text: str) -> tuple[Path, Path]:
    """The config file and the weights of a named model. The weights are downloaded once."""
    codebase, _, name = text.partition(":")
    root = _index_folder(codebase)
    entry = _look_up(list(_entries(root)), codebase, name)
    config, url = root / entry["Config"], entry.get("Weights")
    if not config.is_file():
        raise RequestError(
            f"The index of {codebase} gives {name} a config that is not there: {config}.",
            "Convert the model's checkpoint with --config.",
        )
    if not isinstance(url, str) or urlsplit(url).scheme not in ("http", "https"):
        raise RequestError(
            f"The index of {codebase} has no single download for {name}.",
            f"Convert a checkpoint with --config {config}.",
        )
    return config, _cached(url)


def _index_folder(codebase: str) -> Path:
    spec = find_spec(codebase)
    if spec is None or spec.origin is None:
        raise UnavailableError(f"{codebase} is not installed.", install_line(codebase))
    package = Path(spec.origin).parent
    for folder in (package / ".mim", package.parent):  # a wheel, or a clone
        if (folder / "model-index.yml").is_file():
            return folder
    raise UnavailableError(
        f"The {codebase} in {package} has no model index.",
        "Install it from a wheel, or convert a checkpoint file.",
    )


def _entries(root: Path) -> Iterator[dict[str, Any]]:
    import yaml

    def read(name: str) -> Any:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        return yaml.load((root / name).read_bytes(), loader)

    for name in read("model-index.yml")["Import"]:
        yield from (entry for entry in read(name).get("Models", ()) if entry.get("Config"))


def _look_up(entries: list[dict[str, Any]], codebase: str, name: str) -> dict[str, Any]:
    known: dict[str, dict[str, Any]] = {}
    for entry in entries:
        aliases = entry.get("Alias") or []
        for key in (entry["Name"], *([aliases] if isinstance(aliases, str) else aliases)):
            # Some names are used twice. They then mean the model whose config has that name.
            if key.lower() not in known or Path(entry["Config"]).stem == key:
                known[key.lower()] = entry
    wanted = name.lower()
    if wanted in known:
        return known[wanted]
    nearest = [key for key in known if wanted in key][:5] or difflib.get_close_matches(
        wanted, known, n=5, cutoff=0
    )
    raise RequestError(
        f"The index of {codebase} has no model {name}.",
        "The nearest names:" + "".join(f"\n  {codebase}:{key}" for key in nearest),
    )


def _cached(url: str) -> Path:
    root = Path(os.environ.get("GRAPHPORT_CACHE") or user_cache_path("graphport")).expanduser()
    folder = root / "weights" / hashlib.sha256(url.encode()).hexdigest()[:16]
    name = re.sub(r"[^\w.+-]", "_", urlsplit(url).path.rpartition("/")[2]).lstrip(".")
    weights = folder / (name or "weights.pth")
    cached = weights.exists()
    if cached and _is_readable(weights):
        return weights
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(weights) as scratch:
        _download(url, new := scratch / weights.name)
        if not _is_readable(new):
            cause = f"The download of {url} does not read as a checkpoint."
            raise GraphportError(cause, _TRY_AGAIN)
        if cached or not weights.exists():  # a faster process may be reading its own by now
            new.replace(weights)
    return weights


def _is_readable(weights: Path) -> bool:
    try:
        return bool(read_checkpoint(weights).weights)  # which checks their CRCs
    except RequestError:
        return False


def _download(url: str, target: Path) -> None:
    from urllib.request import Request, urlopen

    request, digest = Request(url, headers={"User-Agent": "graphport"}), hashlib.sha256()
    try:
        with urlopen(request, timeout=_TIMEOUT_SECONDS) as answer, target.open("wb") as file:
            megabytes = range(math.ceil((answer.length or 0) / _MEGABYTE))
            chunks = iter(partial(answer.read, _MEGABYTE), b"")
            steps = chain(track(megabytes, "MB downloaded"), count())  # the length may be unknown
            for _, chunk in zip(steps, chunks, strict=False):
                digest.update(chunk)
                file.write(chunk)
    except Exception as error:
        raise GraphportError(
            f"Could not download {url}. {brief(error)}", f"Check the network, or {_BY_HAND}"
        ) from error
    named = re.search(r"-([0-9a-f]{8})\.pth$", url)  # most names hold the start of their SHA-256
    if named and not digest.hexdigest().startswith(named[1]):
        raise GraphportError(
            f"The download of {url} has an invalid hash: {digest.hexdigest()[:8]}.", _TRY_AGAIN
        )
