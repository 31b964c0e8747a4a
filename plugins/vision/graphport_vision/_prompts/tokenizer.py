"""CLIP's byte-level BPE, with the clean-up that Hugging Face's fast tokenizer does."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from graphport.plugin import RequestError
from graphport_vision._image_model import Array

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


def _stand_in(character: str) -> str:
    if character in "' " or "a" <= character <= "z":
        return character
    return {"L": "a", "N": "0"}.get(unicodedata.category(character)[0], "!")


def _pieces(text: str) -> Iterator[str]:
    spaced = " ".join(unicodedata.normalize("NFC", text).split())
    lowered = "".join(map(str.lower, spaced))  # one by one: a final sigma is not set apart
    for match in _PIECE.finditer("".join(map(_stand_in, lowered))):
        yield lowered[match.start() : match.end()]


class ClipTokenizer:
    """``merges`` is the text of a merges.txt: a heading, then a pair on each line, by rank."""

    def __init__(self, merges: str) -> None:
        pairs = [tuple(line.split(" ")) for line in merges.split("\n")[1:] if line]
        singles = list(_SYMBOLS.values())
        symbols = [*singles, *(symbol + _WORD_END for symbol in singles), *map("".join, pairs)]
        self._ranks = {pair: rank for rank, pair in enumerate(pairs)}
        self._ids = {symbol: number for number, symbol in enumerate(symbols)}
        self._start, self._end = len(symbols), len(symbols) + 1

    def __call__(self, texts: Sequence[str]) -> Array:
        """int64 [texts, length]. Shorter texts are filled up with the end token."""
        rows = [self._tokens(text) for text in texts]
        length = max(map(len, rows))
        return np.array([row + [self._end] * (length - len(row)) for row in rows], np.int64)

    def _tokens(self, text: str) -> list[int]:
        tokens = [self._start]
        for piece in _pieces(text):
            data = piece.encode()
            if len(data) <= CONTEXT * _LONGEST_SYMBOL:
                tokens += [self._ids[symbol] for symbol in self._merged(data)]
            if len(tokens) >= CONTEXT or len(data) > CONTEXT * _LONGEST_SYMBOL:
                raise RequestError(
                    f"The text {text[:40]!r}... is longer than the {CONTEXT} tokens "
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
