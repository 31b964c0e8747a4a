"""Where a conversion goes, and the rules that keep it from destroying anything."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from graphport._bundle.bundle import MANIFEST, Bundle, sidecar
from graphport._errors import GraphportError, RequestError
from graphport._scratch.locks import turn
from graphport._scratch.workspace import move_files_into_place, move_into_place, sweep
from graphport._strays import is_litter
from graphport.plugin._data import FileLayout, Source


def _short_name(source: Source) -> str:
    if source.path is None:
        return re.split("[/:]", source.text)[-1]
    return source.path.resolve().name if source.path.is_dir() else source.path.stem


class Destination:
    """A bundle's folder, or a loose model file."""

    def __init__(self, output: str | os.PathLike[str] | FileLayout | None, source: Source) -> None:
        self.layout = output if isinstance(output, FileLayout) else None
        self.loose = self.layout is not None
        if output is None:
            stem = _short_name(source)
            output = re.sub(r"[^\w.-]+", "-", stem) + "-bundle"
        self.path = output.model if isinstance(output, FileLayout) else Path(output)
        self.resolved = self.path.resolve()
        self.model_name = self.resolved.name if self.loose else "model.onnx"
        self.manifest_name = sidecar(self.resolved).name if self.loose else MANIFEST
        sweep(self.resolved)

    def refuse_overwriting(self, sources: Iterable[Path]) -> None:
        for source in sources:
            if source.resolve().is_relative_to(self.resolved):
                raise RequestError(
                    f"The output {self.path} would replace the source {source}.",
                    "Choose another output.",
                )

    def refuse_foreign_files(self) -> None:
        fix = "Choose a new or empty folder, or move those files away."
        blocker = next(path for path in self.resolved.parents if path.exists())
        if not blocker.is_dir():
            raise RequestError(
                f"The output lies below the file {blocker}.", "Choose another output."
            )
        if self.loose:
            if self.resolved.is_dir():
                raise RequestError(f"The output {self.path} is a folder.", "Give a file's name.")
        elif self.resolved.is_dir():
            with turn(self.resolved):  # halfway through another run's swap, all would be foreign
                foreign = self._foreign_files()
            if foreign:
                more = f" and {len(foreign) - 3} more" if len(foreign) > 3 else ""
                raise RequestError(
                    f"{self.path} holds files that are not part of a bundle: "
                    f"{', '.join(foreign[:3])}{more}.",
                    fix,
                )
        elif self.resolved.exists():
            raise RequestError(
                f"The output {self.path} is a file.", "A bundle is a folder: name one."
            )

    def publish(self, finished: Path) -> Bundle:
        with turn(self.resolved):
            sweep(self.resolved)
            self.refuse_foreign_files()  # again: the conversion took a while
            if self.loose:
                self._publish_files(finished)
                return Bundle(self.resolved if self.path.is_symlink() else self.path)
            move_into_place(finished, self.resolved)
            return Bundle(self.path)

    def _publish_files(self, finished: Path) -> None:
        files = [path for path in finished.rglob("*") if path.is_file()]
        files.sort(key=lambda path: path.name == self.manifest_name)
        for target in (self.resolved.parent / path.relative_to(finished) for path in files):
            if target.is_dir():
                raise RequestError(f"The output {target} is a folder.", "Move it away.")
        move_files_into_place(finished, files, self.resolved)

    def _foreign_files(self) -> list[str]:
        try:
            own = {MANIFEST, *Bundle(self.resolved).manifest.files}
        except GraphportError:
            own = set()
        foreign = []
        pending = [self.resolved]
        for folder in pending:
            for entry in sorted(folder.iterdir()):
                name = entry.relative_to(self.resolved).as_posix()
                if entry.is_dir() and any(file.startswith(f"{name}/") for file in own):
                    pending.append(entry)
                elif not (name in own or is_litter(entry)):
                    foreign.append(name)
        return foreign
