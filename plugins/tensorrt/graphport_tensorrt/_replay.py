"""A runner that answers with what trtexec gave on the target, for the same inputs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

import numpy as np

from graphport.plugin import Artifact, RequestError, Tensors, UnavailableError, brief, read_text

_AGAIN = "Run this bundle's trtexec script again, and give the folder that it fills."
# C++ prints these, and JSON has other names for them.
_NOT_FINITE = re.compile(r"(?<=[\s,\[])(?:-?(nan)(?:\(ind\))?|(-?)inf)(?=[\s,\]])")


def digest(feeds: Tensors) -> str:
    hasher = sha256()
    for array in feeds.values():
        hasher.update(str(array.shape).encode() + array.tobytes())
    return hasher.hexdigest()


def results_name(index: object) -> str:
    return f"outputs-{index}.json"


class Replay:
    def __init__(self, artifact: Artifact, folder: Path) -> None:
        if not artifact.prepared_only:
            raise RequestError(
                "--trtexec-outputs is for a bundle that was made with --prepare-only.",
                "Leave it out.",
            )
        # All are read now, so that a damaged file is not taken for a wrong engine.
        self._answers = {
            key: _read(folder / results_name(index), artifact.built["outputs"])
            for index, key in enumerate(artifact.built["examples"])
        }

    def run(self, feeds: Tensors) -> Tensors:
        answer = self._answers.get(digest(feeds))
        if answer is None:
            raise UnavailableError("the trtexec script runs the stored inputs only, one at a time")
        return answer

    def close(self) -> None:
        self._answers = {}


def _read(path: Path, dtypes: Mapping[str, str]) -> Tensors:
    if not path.is_file():
        raise RequestError(f"There is no file {path}.", _AGAIN)
    text = _NOT_FINITE.sub(lambda m: "NaN" if m[1] else f"{m[2]}Infinity", read_text(path))
    try:
        entries = {entry["name"]: entry for entry in json.loads(text)}
        return {
            name: np.array(entries[name]["values"], dtype).reshape(
                [int(length) for length in re.findall("-?[0-9]+", entries[name]["dimensions"])]
            )
            for name, dtype in dtypes.items()
        }
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise RequestError(
            f"{path} is cut short, or does not hold {', '.join(dtypes)} as trtexec writes them. "
            f"{brief(error)}",
            _AGAIN,
        ) from error
