"""``manifest.json``: what a bundle says about itself."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError

from graphport._errors import RequestError, UnavailableError
from graphport._text import read_json
from graphport.plugin._data import Check, Interface, Stored

FORMAT_VERSION = 1
#: The key of the ONNX metadata entry that repeats the interface.
METADATA_KEY = "graphport"
_SEAL = "manifest_sha256"


def _inside(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or re.search(r"[\\\0]|^.:", name):
        raise ValueError("must be a plain path inside the bundle")
    return name


InnerPath = Annotated[str, AfterValidator(_inside)]


class SourceInfo(Stored):
    name: str
    loader: str
    #: Hash of the weights' file, and of every file that was read, by name.
    sha256: str | None
    files: dict[str, str]


class Setting(Stored):
    value: Any
    origin: Literal["user", "model", "default"]


class BackendInfo(Stored):
    name: InnerPath
    #: Its options, which also hold when the bundle is run.
    options: dict[str, Any]
    #: True if the bundle holds what its compiler needs, and not what the compiler makes.
    prepared_only: bool = False
    #: What the backend recorded about its files, such as the compiler's version.
    built: dict[str, Any] = Field(default_factory=dict)


class Manifest(Interface):
    source: SourceInfo
    #: The source of the first conversion, if this bundle was made from another.
    original_source: SourceInfo | None
    backends: tuple[BackendInfo, ...]
    options: dict[str, Setting]
    steps: tuple[str, ...]
    tools: dict[str, str]
    #: The graph, the raw FP32 network, and the source's stored results.
    model: InnerPath
    network: InnerPath | None
    evidence: InnerPath | None
    #: Further files that the task reads, such as a text encoder.
    assets: tuple[InnerPath, ...] = ()
    #: SHA-256 of every file but the manifest.
    files: dict[InnerPath, str]
    checks: tuple[Check, ...]
    notes: tuple[str, ...]


def write_manifest(path: Path, manifest: Manifest) -> None:
    data = manifest.model_dump(mode="json")
    text = json.dumps({**data, _SEAL: _seal(data)}, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def _seal(data: dict[str, Any]) -> str:
    """A hash of all that the files' own hashes do not cover. It shows edits, not forgery."""
    content = {key: value for key, value in data.items() if key not in (_SEAL, "files")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_manifest(path: Path) -> tuple[Manifest, bool]:
    """The manifest, and whether it is as it was written."""
    data = read_json(path)
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UnavailableError(
            f"{path} has format {version}, and this graphport reads up to {FORMAT_VERSION}.",
            "Upgrade graphport, or convert the source again with this version.",
        )
    fix = "Copy the bundle again, or convert the source again."
    try:
        manifest = Manifest.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise RequestError(
            f"{path} is not a valid manifest ({place}: {first['msg']}).", fix
        ) from error
    named = {manifest.model, manifest.network, manifest.evidence, *manifest.assets} - {None}
    if not manifest.backends or not named <= set(manifest.files):
        raise RequestError(f"{path} does not list the bundle's backends and files.", fix)
    return manifest, data.get(_SEAL) == _seal(data)
