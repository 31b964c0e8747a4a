"""A converted model on the disk."""

import mmap
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from graphport._bundle.manifest import Check, read_manifest
from graphport._bundle.verdict import Verdict
from graphport._options import user_path
from graphport._support.atomic import sweep
from graphport._support.files import sha256
from graphport._support.messages import RequestError

MANIFEST = "manifest.json"


class Bundle:
    """A bundle's folder, or a single model file with its manifest beside it. Usable as a path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        if not self.is_at(self.path):
            sweep(self.path.resolve())  # a run may have been killed as it replaced this one
        self.single_file = not self.path.is_dir()
        self._folder = self.path.parent if self.single_file else self.path
        manifest = _manifest_of(self.path)
        if not self.path.exists():
            raise RequestError(f"There is no bundle at {self.path}.", "Check the path.")
        if not manifest.is_file():
            raise RequestError(
                f"{self.path} is not a bundle: there is no {manifest}.",
                "Give the folder that a conversion wrote, or convert this source first.",
            )
        self.manifest_file = self.file(manifest.name)
        self.manifest, self._unedited = read_manifest(self.manifest_file)
        self._verdict = Verdict(self.manifest.checks, self.manifest.assumptions)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"Bundle({os.fspath(self)!r})"

    @staticmethod
    def is_at(path: Path) -> bool:
        """Whether ``path`` has a manifest."""
        return _manifest_of(path).is_file()

    @property
    def model(self) -> Path:
        """The ONNX file."""
        return self.file(self.manifest.model)

    @property
    def verdict(self) -> str:
        """One line: whether it is verified, what was not run, and what was assumed."""
        return str(self._verdict)

    @property
    def verified(self) -> bool:
        """Whether the conversion ran every check, and all passed."""
        return self._verdict.status == "passed"

    @property
    def failed(self) -> bool:
        """Whether this is the work of a failed conversion, which ``--keep-failed`` has kept."""
        return self._verdict.status == "failed"

    def to_json(self) -> dict[str, Any]:
        """What ``--json`` prints for it."""
        own = {"bundle": str(self.path), "verified": self.verified, "verdict": self.verdict}
        return own | self.manifest.model_dump(mode="json")

    def file(self, name: str) -> Path:
        """The path of the file that the manifest calls ``name``."""
        path = self._folder / name
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self._folder)):
            raise RequestError(
                f"{name} leads out of the bundle {self.path}, so it is not read.",
                "If it is a link of your own, copy the bundle with its files in place (cp -rL).",
            )
        return path

    def asset(self, name: str) -> Path:
        """The same for one of ``Model.assets``, whose ``name`` a task has from its description."""
        if name not in self.manifest.assets:
            raise RequestError(
                f"The manifest of {self.path} names {name}, which is not among its files.",
                "Copy the bundle again, or convert the source again.",
            )
        return self.file(name)

    def check_files(self, besides: Collection[str] = ()) -> Check:
        """Compare the manifest and the files, ``besides`` those named, with their hashes."""
        edited = [] if self._unedited else ["the manifest has been edited"]
        if faults := changed_files(self, besides) + edited:
            return Check(name="files", status="failed", detail=", ".join(faults))
        count = len(self.manifest.files.keys() - besides) + 1
        return Check(name="files", status="passed", detail=f"all {count} match their hashes")

    def require_whole(self) -> None:
        """Raise ``RequestError`` unless ``check_files`` passes."""
        if (check := self.check_files()).status == "failed":
            raise RequestError(
                f"{self.path} is not as it was written: {check.detail}.",
                "Copy the bundle again, or convert the source again. To rename classes, convert "
                "the bundle to a new folder, with --labels FILE.",
            )


def sidecar(model: Path) -> Path:
    """Where the manifest of a single model file lies."""
    return model.with_name(f"{model.name}.{MANIFEST}")


def _manifest_of(path: Path) -> Path:
    return sidecar(path) if path.name and not path.is_dir() else path / MANIFEST


def edited_files(bundle: Bundle) -> list[str]:
    """The files that are there, and not as they were written."""
    paths = {name: bundle._folder / name for name in bundle.manifest.files}
    edited = [n for n, p in paths.items() if p.is_file() and sha256(p) != bundle.manifest.files[n]]
    return edited + [bundle.manifest_file.name] * (not bundle._unedited)


def changed_files(bundle: Bundle, besides: Collection[str] = ()) -> list[str]:
    manifest, faults = bundle.manifest, []
    graphs = {manifest.model, manifest.network, *manifest.assets}
    for name, digest in manifest.files.items():
        if name in besides:
            continue
        if not (path := bundle.file(name)).is_file():
            faults.append(f"{name} is missing")
        elif sha256(path) != digest:
            faults.append(f"{name} has changed")
        elif name in graphs and _names_other_files(path):
            faults.append(f"{name} has weights in other files")
    for info in () if bundle.single_file else manifest.backends:
        # A backend opens its files by their names, listed or not.
        folder = bundle.file(info.name)
        for path in sorted(folder.rglob("*")):
            bundle.file(path.relative_to(folder.parent).as_posix())
    return faults


def _names_other_files(path: Path) -> bool:
    """Whether it is a graph with external data, which a runtime would fetch. We write none."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # The key, after its length in any spelling. Only then is onnx worth importing.
        if all(data.find(start + b"location") < 0 for start in (b"\x08", b"\x00")):
            return False
    from graphport._support.onnx_files import has_external_data

    return has_external_data(path)
