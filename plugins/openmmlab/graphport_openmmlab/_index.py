"""Models by name: a codebase's model index, and a cache of the weights that it points to."""

from __future__ import annotations

import difflib
import hashlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from graphport.plugin import (
    GraphportError,
    RequestError,
    UnavailableError,
    brief,
    install_line,
    track,
)
from graphport_openmmlab._stack import CODEBASES
from graphport_torch import read_checkpoint

_BLOCK = 1 << 20
_TIMEOUT_SECONDS = 60
_ABANDONED_SECONDS = 24 * 3600
_BY_HAND = "get the file yourself, and convert it with --config."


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


def _cache_folder() -> Path:
    if chosen := os.environ.get("GRAPHPORT_CACHE"):
        return Path(chosen).expanduser()
    variable, usual = {
        "win32": ("LOCALAPPDATA", "AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", ".cache"))
    return Path(os.environ.get(variable) or Path.home() / usual, "graphport")


def _cached(url: str) -> Path:
    folder = _cache_folder() / "weights" / hashlib.sha256(url.encode()).hexdigest()[:16]
    name = re.sub(r"[^\w.+-]", "_", urlsplit(url).path.rpartition("/")[2]).lstrip(".")
    weights = folder / (name or "weights.pth")
    # Not every name holds a hash, so the cache keeps its own.
    record = folder / f"{weights.name}.sha256"
    with suppress(OSError):
        if record.read_bytes() == _sha256(weights).encode():
            return weights
    folder.mkdir(parents=True, exist_ok=True)
    for part in folder.glob("*.part"):  # left by a killed process, unless it is still growing
        with suppress(OSError):
            if time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                part.unlink()
    handle, scratch = tempfile.mkstemp(".part", dir=folder)
    part = Path(scratch)
    try:
        with os.fdopen(handle, "wb") as file:
            _download(url, file)
        digest = _checked_digest(part, url)
        record.write_bytes(digest.encode())
        try:
            part.replace(weights)
        except PermissionError:  # Windows: another process was faster, and has its file open
            if _sha256(weights) != digest:
                raise
    finally:
        part.unlink(missing_ok=True)
    return weights


def _download(url: str, file: IO[bytes]) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            length = response.length
            for _ in track(range(0, length or 0, _BLOCK)):
                file.write(response.read(_BLOCK))
            while block := response.read(_BLOCK):  # a server need not tell the length
                file.write(block)
    except (OSError, HTTPException) as error:
        raise GraphportError(
            f"Could not download {url}. {brief(error)}", f"Check the network, or {_BY_HAND}"
        ) from error
    if length is not None and file.tell() != length:
        raise GraphportError(
            f"The download of {url} ended after {file.tell()} of {length} bytes.",
            f"Try again, or {_BY_HAND}",
        )


def _checked_digest(path: Path, url: str) -> str:
    digest = _sha256(path)
    promised = re.search(r"-([0-9a-f]{8})\.pth$", url)
    if promised and not digest.startswith(promised[1]):
        raise GraphportError(
            f"The download of {url} has the SHA-256 {digest[:8]}..., not the one in its name.",
            f"Try again, or {_BY_HAND}",
        )
    try:
        read_checkpoint(path)
    except RequestError as error:
        raise GraphportError(
            f"The download of {url} does not read as a checkpoint.",
            f"A proxy may have answered in its place. Check the network, or {_BY_HAND}",
        ) from error
    return digest


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()
