"""A converted model on the disk."""

from __future__ import annotations

import os
from pathlib import Path

from graphport._bundle.manifest import BackendInfo, read_manifest
from graphport._errors import RequestError
from graphport._inputs import sha256
from graphport.plugin._data import Check, Interface
from graphport.plugin._records import Artifact

MANIFEST = "manifest.json"


def sidecar(model: Path) -> Path:
    """Where the manifest of a loose model file lies."""
    return model.with_name(f"{model.name}.{MANIFEST}")


def artifact_of(model: Path, loose: bool, interface: Interface, backend: BackendInfo) -> Artifact:
    """A backend's files, which lie in a folder of its own or beside a loose model."""
    return Artifact(
        model,
        model.parent if loose else model.parent / backend.name,
        precision=interface.precision,
        axes=interface.axes,
        built=backend.built,
        prepared_only=backend.prepared_only,
    )


class Bundle:
    """A bundle's folder, or a loose model file with its manifest beside it. Usable as a path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        is_folder = self.path.is_dir()
        self.loose = not is_folder
        self._folder = self.path if is_folder else self.path.parent
        manifest = self.path / MANIFEST if is_folder else sidecar(self.path)
        if not self.path.exists():
            raise RequestError(f"There is no bundle at {self.path}.", "Check the path.")
        if not manifest.is_file():
            raise RequestError(
                f"{self.path} is not a bundle: there is no {manifest}.",
                "Give the folder that a conversion wrote, or convert this source first.",
            )
        self.manifest, self._unedited = read_manifest(manifest)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"Bundle({os.fspath(self)!r})"

    @property
    def model(self) -> Path:
        """The ONNX file."""
        return self.file(self.manifest.model)

    @property
    def verified(self) -> bool:
        """Whether the conversion ran every check, and all passed."""
        return all(check.status == "passed" for check in self.manifest.checks)

    @property
    def failed(self) -> bool:
        """Whether this is the work of a failed conversion, which ``--keep-failed`` has kept."""
        return any(check.status == "failed" for check in self.manifest.checks)

    def file(self, name: str) -> Path:
        """The path of a file that the manifest names."""
        return self._folder / name

    def check_files(self) -> Check:
        """Compare the files, and the manifest itself, with the hashes that it holds."""
        faults = changed_files(self) + ["the manifest has been edited"] * (not self._unedited)
        if faults:
            return Check(name="files", status="failed", detail=", ".join(faults))
        count = len(self.manifest.files) + 1
        return Check(name="files", status="passed", detail=f"all {count} match their hashes")


def changed_files(bundle: Bundle) -> list[str]:
    return [
        f"{name} has changed" if bundle.file(name).is_file() else f"{name} is missing"
        for name, digest in bundle.manifest.files.items()
        if not bundle.file(name).is_file() or sha256(bundle.file(name)) != digest
    ]


def require_whole(bundle: Bundle) -> None:
    check = bundle.check_files()
    if check.status == "failed":
        raise RequestError(
            f"{bundle.path} is not as it was written: {check.detail}.",
            "Copy the bundle again, or convert the source again.",
        )
