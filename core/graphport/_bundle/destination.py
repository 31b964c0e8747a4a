"""Where a conversion goes, and the rules that keep it from destroying anything."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from graphport._bundle.bundle import MANIFEST, Bundle, sidecar
from graphport._options import user_path
from graphport._support.atomic import (
    backup_name,
    directory_lock,
    move_files_into_place,
    move_into_place,
    sweep,
    workspace,
)
from graphport._support.files import is_litter, sha256
from graphport._support.messages import GraphportError, RequestError, note

_NOTICE = "PRIVATE.txt"
_WARNING = (
    "PRIVATE: these files hold your own data, such as your images.\n"
    "The bundle beside this folder does not. Do not give this folder away with it.\n\n"
)


class Destination:
    """The place of a bundle. Making one refuses a place where anything would be lost.

    Args:
        output: The path that the user gave. With None, it is named after the source.
        source: The source's path or name.
        replace: Whether edited and foreign files may be replaced.
        single_file: Whether ``output`` is a model file, and not a folder.
    """

    def __init__(
        self,
        output: str | os.PathLike[str] | None,
        source: str,
        replace: bool,
        single_file: bool = False,
    ) -> None:
        self._replace, self.single_file = replace, single_file
        if output is None:
            output = re.sub(r"[^\w.-]+", "-", _short_name(source)) + "-bundle"
        self.path = user_path(output)
        self.resolved = self.path.resolve()
        self.model_name = self.resolved.name if single_file else "model.onnx"
        self.manifest_name = sidecar(self.resolved).name if single_file else MANIFEST
        sweep(self.resolved)
        self.refuse_overwriting([Path(source)] if os.path.exists(source) else [])  # noqa: PTH110
        self._refuse_foreign_files()

    def refuse_overwriting(self, sources: Iterable[Path]) -> None:
        """Raise ``RequestError`` if one of the files ``sources`` lies here."""
        for source in sources:
            if source.resolve().is_relative_to(self.resolved):
                raise RequestError(
                    f"The output {self.path} would replace the source {source}.",
                    "Choose another output.",
                )

    def _refuse_foreign_files(self) -> None:
        blocker = next(path for path in self.resolved.parents if path.exists())
        if not blocker.is_dir():
            cause = f"The output lies below the file {blocker}."
            raise RequestError(cause, "Choose another output.")
        if self.single_file:
            if self.resolved.is_dir():
                raise RequestError(f"The output {self.path} is a folder.", "Give a file's name.")
        elif self.resolved.exists() and not self.resolved.is_dir():
            raise RequestError(f"The output {self.path} is a file.", "Name a folder.")
        elif self.resolved.exists() and not self._replace:
            with directory_lock(self.resolved):  # halfway through a swap, all would look foreign
                self._refuse_loss()

    def publish(self, finished: Path) -> Bundle:
        """Move the folder ``finished`` here, from this place's ``workspace``."""
        with directory_lock(self.resolved):
            sweep(self.resolved)
            self._refuse_foreign_files()  # again: the conversion took a while
            if self.single_file:
                self._publish_files(finished, self.resolved.parent)
                return Bundle(self.resolved if self.path.is_symlink() else self.path)
            if self._replace and self.resolved.is_dir() and self._foreign_files():
                self._publish_files(finished, self.resolved)
            else:
                move_into_place(finished, self.resolved)
            return Bundle(self.path)

    def _refuse_loss(self) -> None:
        if foreign := self._foreign_files():
            raise RequestError(
                f"{self.path} holds files that are not part of a bundle: {_first_few(foreign)}.",
                "Choose a new or empty folder, or move those files away. With --replace they "
                "stay, unless the bundle has a file of the same name.",
            )
        if edited := (earlier := self._earlier()) and earlier.edited_files():
            raise RequestError(
                f"{self.path} holds edited files, which would be lost: {_first_few(edited)}.",
                "Choose another output, or add --replace. To rename classes, give --labels FILE.",
            )

    def _publish_files(self, finished: Path, home: Path) -> None:
        """File by file, among others of the user's."""
        files = [path for path in finished.rglob("*") if path.is_file()]
        files.sort(key=lambda path: path.name == self.manifest_name)
        places = {home / path.relative_to(finished): path for path in files}
        for place in places:
            if place.is_dir():
                raise RequestError(f"The output {place} is a folder.", "Move it away.")
        earlier = self._earlier()
        listed = earlier.manifest.files if earlier and not self.single_file else ()
        stale = [home / name for name in listed]
        at_risk = [] if self._replace else self._not_ours(places, finished / self.model_name)
        kept = {place: backup_name(place) for place in at_risk}
        move_files_into_place(finished, files, home, stale, kept)
        folders = {folder for each in stale for folder in each.parents if home in folder.parents}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()  # if it is empty now
        for place, name in kept.items():
            note(f"The earlier {place.name} is kept as {name}.", keep=False)

    def _not_ours(self, places: Mapping[Path, Path], new: Path) -> list[Path]:
        """The files in the way that this same source has not led to, or that were edited since."""
        written: dict[str, str] = {}
        earlier = self._earlier()
        if earlier and earlier.manifest.source.sha256 == Bundle(new).manifest.source.sha256:
            written = earlier.manifest.files | earlier.manifest.further_files
            if self.manifest_name not in earlier.edited_files():
                written[self.manifest_name] = sha256(sidecar(self.resolved))
        home = self.resolved.parent
        return [
            place
            for place, path in places.items()
            if place.is_file()
            and sha256(place) not in (written.get(place.relative_to(home).as_posix()), sha256(path))
        ]

    def _earlier(self) -> Bundle | None:
        with suppress(GraphportError):
            return Bundle(self.resolved)
        return None

    def _foreign_files(self) -> list[str]:
        earlier = self._earlier()
        own = {MANIFEST, *earlier.manifest.files} if earlier else set()
        foreign = []
        pending = [self.resolved]
        for folder in pending:
            for entry in sorted(folder.iterdir()):
                name = entry.relative_to(self.resolved).as_posix()
                ours = any(file.startswith(f"{name}/") for file in own)
                if entry.is_dir() and not entry.is_symlink() and ours:
                    pending.append(entry)
                elif not (name in own or is_litter(entry)):
                    foreign.append(name)
        return foreign


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def publish_private(finished: Path, bundle: Path) -> None:
    """Move files that hold the user's data, such as calibration samples, beside the bundle."""
    target = bundle.with_name(f"{bundle.name}-private")
    (finished / _NOTICE).write_bytes(_notice_for(finished))
    finished.chmod(0o700)
    notice = target / _NOTICE
    if target.exists() and not (notice.is_file() and notice.read_bytes() == _notice_for(target)):
        kept = target.rename(backup_name(target))
        note(f"{target} held other files, and is kept as {kept.name}.", keep=False)
    with workspace(target) as scratch:
        move_into_place(finished.rename(scratch / "finished"), target)
    note(f"{target} is private: it holds your data, and the bundle does not.", keep=False)


def _notice_for(folder: Path) -> bytes:
    """With the files' hashes, so that a later run can tell whether they are still its own."""
    files = [p for p in sorted(folder.rglob("*")) if p.is_file() and not is_litter(p)]
    lines = [
        f"{sha256(p)}  {p.relative_to(folder).as_posix()}\n" for p in files if p.name != _NOTICE
    ]
    return "".join([_WARNING, *lines]).encode(errors="backslashreplace")


def _short_name(source: str) -> str:
    if not os.path.exists(source):  # noqa: PTH110
        return re.split("[/:]", source)[-1]
    return Path(source).resolve().name if Path(source).is_dir() else Path(source).stem
