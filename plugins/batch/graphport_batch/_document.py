"""A recipe's TOML, and the places in it."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphport.plugin import RequestError, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MOST_BYTES = 2**21


@dataclass(frozen=True)
class Place:
    """A key of the top level or of a job, counted from 1, or of one of their matrices."""

    job: int | None
    key: str
    in_matrix: bool = False

    def __str__(self) -> str:
        return f"job {self.job}, " * bool(self.job) + "matrix." * self.in_matrix + self.key


class Document:
    def __init__(self, path: Path) -> None:
        self.path, self._text = path, read_text(path, _MOST_BYTES)
        try:
            self.values: dict[str, Any] = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"{path} is not valid TOML: {error}.",
                "Put texts in quotes, and a path with backslashes in single ones.",
            ) from error

    def error(self, place: Place, cause: str, fix: str) -> RequestError:
        line = self._line(place)
        return RequestError(f"{self.path}{f', line {line}' * bool(line)} ({place}): {cause}", fix)

    def _line(self, place: Place) -> int | None:
        """TOML readers keep no positions. This knows the usual layout, of a key on each line."""
        jobs, table = 0, ""
        wanted = ".".join(["jobs"] * bool(place.job) + ["matrix"] * place.in_matrix)
        for number, line in enumerate(self._text.split("\n"), 1):
            if header := re.match(r"\s*\[\[?\s*([\w.-]+)\s*\]", line):
                table = header[1]
                jobs += table == "jobs"
            here = table == wanted and place.job in (None, jobs)
            if here and re.match(rf"\s*[\"']?{re.escape(place.key)}[\"']?\s*[=.]", line):
                return number
        return None
