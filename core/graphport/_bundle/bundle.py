"""A converted model on the disk, and the verdict that its checks amount to."""

import mmap
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from graphport._bundle.manifest import PLAIN_FORMAT, Assumption, Check, read_manifest
from graphport._options import user_path
from graphport._support.atomic import sweep
from graphport._support.files import DATA_SUFFIX, sha256
from graphport._support.messages import RequestError, VerificationError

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

    def external_data(self, name: str) -> Path | None:
        """The file with the weights of the graph ``name``, if they are over 2 GB."""
        data, manifest = name + DATA_SUFFIX, self.manifest
        listed = manifest.format_version > PLAIN_FORMAT and data in manifest.files
        return self.file(data) if listed else None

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
        if faults := self.changed_files(besides) + edited:
            return Check(name="files", status="failed", detail=", ".join(faults))
        count = len(self.manifest.files.keys() - besides) + 1
        return Check(name="files", status="passed", detail=f"all {count} match their hashes")

    def edited_files(self) -> list[str]:
        """The files that are there, and not as they were written."""
        paths = {name: self._folder / name for name in self.manifest.files}
        edited = [
            n for n, p in paths.items() if p.is_file() and sha256(p) != self.manifest.files[n]
        ]
        return edited + [self.manifest_file.name] * (not self._unedited)

    def changed_files(self, besides: Collection[str] = ()) -> list[str]:
        """What is wrong with the files, ``besides`` those named."""
        manifest, faults = self.manifest, []
        graphs = {manifest.model, manifest.network, *manifest.assets}
        for name, digest in manifest.files.items():
            if name in besides:
                continue
            if not (path := self.file(name)).is_file():
                faults.append(f"{name} is missing")
            elif sha256(path) != digest:
                faults.append(f"{name} has changed")
            elif name in graphs and _names_other_files(path, self.external_data(name)):
                faults.append(f"{name} has weights in other files")
        for info in () if self.single_file else manifest.backends:
            # A backend opens its files by their names, listed or not.
            folder = self.file(info.name)
            for path in sorted(folder.rglob("*")):
                self.file(path.relative_to(folder.parent).as_posix())
        return faults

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


def _names_other_files(path: Path, own: Path | None) -> bool:
    """Whether it is a graph with external data beyond its ``own``, which a runtime would fetch."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # The key, after its length in any spelling. Only then is onnx worth importing.
        if all(data.find(start + b"location") < 0 for start in (b"\x08", b"\x00")):
            return False
    from graphport._support.onnx_files import data_locations

    return bool(data_locations(path) - {own and own.name})


@dataclass(frozen=True)
class Verdict:
    """The sum of some ``checks``, with the ``assumptions`` that no check can cover."""

    checks: Sequence[Check]
    assumptions: Sequence[Assumption] = ()

    @property
    def status(self) -> Literal["passed", "failed", "not run"]:
        if self._with("failed"):
            return "failed"
        return "not run" if self._with("not run") else "passed"

    def __str__(self) -> str:
        if self.status == "passed":
            backends = dict.fromkeys(check.backend for check in self.checks if check.backend)
            line = f"Verified against the source, on {' and '.join(backends)}"
        elif self.status == "failed":
            line = "Verification failed"
        else:
            line = f"Not verified: these checks were not run: {_names(self._with('not run'))}"
        if self.assumptions:
            line += f". Assumed, and not checked: {'; '.join(map(str, self.assumptions))}"
        return line

    def rows(self) -> list[tuple[str, str, str]]:
        """The checks as a table for people."""
        several = len({check.backend for check in self.checks} - {None}) > 1
        return [
            (c.status, f"{c.name} ({c.backend})" if c.backend and several else c.name, c.detail)
            for c in self.checks
        ]

    def require_no_fault(self, fix: str) -> None:
        """Raise, with ``fix``, for a check that failed or that better input would decide."""
        if failed := self._with("failed"):
            # Checks follow the data's way, so the first is nearest to the cause.
            first, *others = failed
            also = ", ".join(dict.fromkeys(check.name for check in others))
            cause = f"The {first.name} check failed{_where(first)}: {first.detail}."
            raise self._error(first, cause + (f" Also failed: {also}." if others else ""), fix)
        for check in self._with("not run"):
            if check.needs:
                cause = f"The {check.name} check cannot decide{_where(check)}: {check.detail}."
                raise self._error(check, cause, check.needs)

    def _with(self, status: str) -> list[Check]:
        return [check for check in self.checks if check.status == status]

    def _error(self, check: Check, cause: str, fix: str) -> VerificationError:
        error = VerificationError(cause, fix)
        error.stage, error.checks = f"verify ({check.name})", tuple(self.checks)
        return error


def _where(check: Check) -> str:
    return f" on {check.backend}" if check.backend else ""


def _names(checks: Sequence[Check]) -> str:
    return ", ".join(dict.fromkeys(check.name + _where(check) for check in checks))
