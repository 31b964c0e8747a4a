"""For models that take text prompts: reading texts and their features, and CLIP's tokenizer."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import RequestError, Source, brief, note, read_arrays, read_json, read_text
from graphport_vision._description import Array

__all__ = [
    "ClipTokenizer",
    "coco_classes",
    "read_features",
    "read_texts",
    "require_one_each",
    "unit_length",
]

_FILE_SUFFIXES = (".json", ".txt", ".names", ".csv", ".npy", ".yaml", ".yml")
_JSON_FORMS = 'Write ["cat", "dog"], or [["cat", "kitty"], ["dog"]] with synonyms.'
_UNIT_LENGTH_GAP = 1e-3

#: The most tokens in a text, with its start and end.
CONTEXT = 77

_WORD_END = "</w>"
_KEPT_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED_BYTES = [byte for byte in range(256) if byte not in _KEPT_BYTES]
_SYMBOLS = {byte: chr(byte) for byte in _KEPT_BYTES} | {
    byte: chr(256 + place) for place, byte in enumerate(_MOVED_BYTES)
}
# Matched against a copy of the text in ASCII, since `re` has no classes for Unicode's categories.
_PIECE = re.compile(r"'(?:s|t|re|ve|m|ll|d)|[a-z]+|0|[!']+")
# No symbol is longer, so a text above this many bytes for each token cannot fit.
_LONGEST_SYMBOL = 32


@dataclass(frozen=True)
class Texts:
    names: tuple[str, ...]
    #: Whether a blank entry ended the list, which is how YOLO-World's lists ask for padding.
    padded: bool = False
    file: Path | None = None


def read_texts(value: str | Path | Sequence[str]) -> Texts:
    """The prompts that a user gave: their ``names``, any ``file``, and whether ``padded``.

    Args:
        value: A comma-separated list, a sequence, JSON, or a file of JSON or of one text a line.
    """
    file = _file_named(value)
    origin = str(file or "The list of texts")
    if file:
        text = read_text(file)
        is_json = file.suffix.lower() == ".json" or _is_json(text)
        entries = _from_json(read_json(file), origin) if is_json else _filled(text.split("\n"))
    elif isinstance(value, str):
        is_json = _is_json(value)
        entries = _from_json(json.loads(value), origin) if is_json else _filled(value.split(","))
    else:
        assert not isinstance(value, Path)
        entries = list(value)
    names = [" ".join(entry.split()) for entry in entries]
    padded = bool(names) and not names[-1]
    names = names[:-1] if padded else names
    if not names:
        raise RequestError(f"{origin} is empty.", 'Name at least one thing, as in "cat,dog".')
    if "" in names:
        raise RequestError(
            f"{origin} has a blank entry at place {names.index('') + 1}.",
            "Remove it. Only the last entry may be blank, and is then the padding prompt.",
        )
    for name in names:
        if any("\ud800" <= character <= "\udfff" for character in name):
            raise RequestError(
                f"The text {name!a} is not valid Unicode.", "Give the texts in a UTF-8 file."
            )
    return Texts(tuple(names), padded, file)


def coco_classes() -> tuple[str, ...]:
    """The 80 classes of COCO, as default prompts."""
    text = (resources.files("graphport_vision") / "coco.txt").read_text(encoding="utf-8")
    return tuple(text.splitlines())


def read_features(path: Path, width: int) -> Array:
    """Text features [K, width] from an .npy file, as they are stored.

    Args:
        path: The user's file.
        width: The length of a feature vector in the model.
    """
    fix = f"Save a float array of shape [texts, {width}] with numpy.save."
    if not path.is_file():
        raise RequestError(f"There is no file {path}.", "Check the path.")
    stored = read_arrays(path)
    if not isinstance(stored, np.ndarray):
        raise RequestError(f"{path} is an .npz archive, not an .npy array.", fix)
    rows = stored[0] if stored.ndim == 3 and len(stored) == 1 else np.atleast_2d(stored)
    if stored.dtype.kind != "f" or rows.ndim != 2 or rows.shape[1] != width or not len(rows):
        raise RequestError(
            f"{path} holds {stored.dtype.name} {list(stored.shape)}, "
            f"and this model takes {width} floats for each text.",
            fix,
        )
    features = np.array(rows, np.float32, order="C")
    if not np.isfinite(features).all() or not features.any(axis=1).all():
        raise RequestError(
            f"{path} holds NaN, infinity or a row of zeros.", "Compute the features again."
        )
    return features


def unit_length(features: Array, path: Path) -> Array:
    """The features with a length of 1, as a text encoder gives them.

    Args:
        features: A row for each text. Longer ones would shift every result, silently.
        path: Their file, for the note.
    """
    lengths = np.linalg.norm(features.astype(np.float64), axis=1, keepdims=True)
    if np.abs(lengths - 1).max() <= _UNIT_LENGTH_GAP:
        return features
    note(f"The rows of {path} were scaled to length 1, as the model expects.")
    return np.asarray(features / lengths, np.float32)


def require_one_each(texts: Texts, rows: int, holder: str) -> None:
    """Refuse names that are not as many as the embeddings.

    Args:
        texts: What ``read_texts`` gave.
        rows: The number of embeddings.
        holder: What holds them, for the error.
    """
    count = len(texts.names) + texts.padded
    if count != rows:
        raise RequestError(
            f"There are {count} names, and {holder} holds {rows} embeddings.",
            "Give one name for each, in their order.",
        )


def _file_named(value: str | Path | Sequence[str]) -> Path | None:
    if not isinstance(value, str):
        return value if isinstance(value, Path) else None
    path = Source(value).path
    # A folder named "cat" must not get in the way of the prompt.
    if path and not path.is_dir():
        return path
    if value.lower().endswith(_FILE_SUFFIXES) or value.startswith(("/", "./", "../", "~/")):
        raise RequestError(f"There is no file {value}.", 'Check the path, or give "cat,dog".')
    return None


def _filled(entries: Sequence[str]) -> list[str]:
    return [entry for entry in entries if entry.strip()]


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith(("[", "{")):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"The texts start like JSON, and are not valid JSON. {brief(error)}", _JSON_FORMS
        ) from error
    return True


def _from_json(entries: Any, origin: str) -> list[str]:
    if not isinstance(entries, list):
        raise RequestError(f"{origin} is not a JSON list.", _JSON_FORMS)
    firsts = [entry[0] if isinstance(entry, list) and entry else entry for entry in entries]
    for place, first in enumerate(firsts, 1):
        if not isinstance(first, str):
            raise RequestError(f"{origin}: entry {place} is not a text.", _JSON_FORMS)
    return firsts


def _ascii_class(character: str) -> str:
    if character in "' " or "a" <= character <= "z":
        return character
    return {"L": "a", "N": "0"}.get(unicodedata.category(character)[0], "!")


def _pieces(text: str) -> Iterator[str]:
    spaced = " ".join(unicodedata.normalize("NFC", text).split())
    lowered = "".join(map(str.lower, spaced))  # one by one: a final sigma is not set apart
    for match in _PIECE.finditer("".join(map(_ascii_class, lowered))):
        yield lowered[match.start() : match.end()]


class ClipTokenizer:
    """CLIP's byte-level BPE, with the clean-up that Hugging Face's fast tokenizer does.

    Args:
        merges: The text of a merges.txt: a heading, then a pair on each line, by rank.
        context: The most tokens in a text, with its start and end.
    """

    def __init__(self, merges: str, context: int = CONTEXT) -> None:
        self._context = context
        pairs = [tuple(line.split(" ")) for line in merges.split("\n")[1:] if line]
        singles = list(_SYMBOLS.values())
        symbols = [*singles, *(symbol + _WORD_END for symbol in singles), *map("".join, pairs)]
        self._ranks = {pair: rank for rank, pair in enumerate(pairs)}
        self._ids = {symbol: number for number, symbol in enumerate(symbols)}
        self._start, self._end = len(symbols), len(symbols) + 1

    def __call__(self, texts: Sequence[str]) -> Array:
        """The tokens, int64 [texts, length].

        Args:
            texts: The prompts. Shorter ones are filled up with the end token.
        """
        rows = [self._tokens(text) for text in texts]
        length = max(map(len, rows))
        return np.array([row + [self._end] * (length - len(row)) for row in rows], np.int64)

    def _tokens(self, text: str) -> list[int]:
        tokens = [self._start]
        for piece in _pieces(text):
            data = piece.encode()
            if len(data) <= CONTEXT * _LONGEST_SYMBOL:
                tokens += [self._ids[symbol] for symbol in self._merged(data)]
            if len(tokens) >= self._context or len(data) > CONTEXT * _LONGEST_SYMBOL:
                raise RequestError(
                    f"The text {text[:40]!r}... is longer than the {self._context} tokens "
                    "that the text encoder takes.",
                    "Shorten it. Texts are separated by commas, or by lines in a file.",
                )
        return [*tokens, self._end]

    def _merged(self, data: bytes) -> list[str]:
        symbols = [_SYMBOLS[byte] for byte in data]
        symbols[-1] += _WORD_END
        while known := [
            (self._ranks[pair], place)
            for place, pair in enumerate(pairwise(symbols))
            if pair in self._ranks
        ]:
            _, place = min(known)
            symbols[place : place + 2] = [symbols[place] + symbols[place + 1]]
        return symbols
