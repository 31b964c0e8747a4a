"""Keeping the user's folders and file names out of a bundle, which may go to a customer."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from graphport._api.stages import ConversionJob
from graphport._bundle.manifest import HIDDEN
from graphport._options import Options, user_path

# From the root, a drive, the home folder or the current one. ONNX's names for nodes start with a
# slash too, and messages have them in quotes.
_ROOTED = r"""(?<![\w'")])(?:~|\.{1,2}|[A-Za-z]:)?[/\\][^\s/\\]+[/\\]"""
_REST = r"(?:\S*[^\s.,:;)])?"


class PrivatePaths:
    """The paths that a conversion was given. Only the names of the ``shown`` files may be told."""

    def __init__(self, paths: Iterable[Path], shown: Iterable[Path] = ()) -> None:
        self._shown = {path.name for path in shown}
        forms = {form for path in paths for form in (path, path.absolute(), path.resolve())}
        forms |= {Path.cwd(), user_path("~")}
        texts = {str(form) for form in forms if form.name} - self._shown
        #: A folder such as "images" is an ordinary word too.
        self._words = {text for text in texts if re.fullmatch(r"[\w -]+", text)}
        starts = (re.escape(text + os.sep * (text in self._words)) for text in texts)
        known = "|".join([*sorted(starts, key=len, reverse=True), _ROOTED])
        self._pattern = re.compile(rf"(?<![\w-])(?:{known}){_REST}")

    @classmethod
    def of(cls, job: ConversionJob) -> PrivatePaths:
        model, request = job.conversion.model, job.conversion.request
        classes = job.registry.options("convert", job.records)
        given = [path for options in classes for _, path in request.read(options).paths()]
        sets = [path for each in model.validation_sets for path in (each.folder, each.listing)]
        source = list(filter(None, [job.source.path, *model.files]))
        return cls([*given, *filter(None, sets), *source], shown=source)

    def tell(self, notes: Sequence[str]) -> tuple[str, ...]:
        """The notes that name none of them, and that there were others."""
        told = tuple(text for text in notes if not self._occur_in(text))
        hidden = len(notes) - len(told)
        return told + (f"Notes that name files, and are not recorded: {hidden}.",) * (hidden > 0)

    def _occur_in(self, text: str) -> bool:
        """When in doubt, they do."""
        tokens = {token.strip(".,:;()") for token in text.split()} - self._shown
        return bool(
            self._pattern.search(text)
            or any(re.search(rf"\b{re.escape(word)}\b", text) for word in self._words)
            or any(re.search(r"\w[./\\]\w", each) and os.path.lexists(each) for each in tokens)
        )

    def hide(self, value: Any) -> Any:
        """A text or JSON data, without the paths."""
        if isinstance(value, str):
            return self._pattern.sub(HIDDEN, value)
        if isinstance(value, dict):
            return {key: self.hide(each) for key, each in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list | tuple) else value


def without_paths(options: Options) -> dict[str, Any]:
    """As JSON data. That a path was given is recorded, and not which."""
    values = options.model_dump(mode="json")
    for name, _ in options.paths():
        values[name] = [HIDDEN] * len(values[name]) if options.repeats(name) else HIDDEN
    return values
