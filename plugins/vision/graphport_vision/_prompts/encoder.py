"""Turning texts into features with a bundle's own encoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from graphport.plugin import RequestError, Runner, open_graph, read_arrays
from graphport_vision._detection.description import Prompts
from graphport_vision._image_model import Array
from graphport_vision._prompts.tokenizer import ClipTokenizer

_AT_ONCE = 64
_LISTS_REMEMBERED = 32


class TextEncoder:
    """Opens its files on first use: the encoder is several times the detector's size."""

    def __init__(
        self, prompts: Prompts, locate: Callable[[str], Path], threads: int | None
    ) -> None:
        self._prompts = prompts
        self._locate = locate
        self._threads = threads
        self.encode = lru_cache(_LISTS_REMEMBERED)(self._encode)

    @cached_property
    def stored(self) -> Array:
        """The features of the bundle's own texts, and last the padding prompt's if it has one."""
        return np.asarray(read_arrays(self._locate(self._prompts.features)))

    def _encode(self, texts: Sequence[str]) -> Array:
        chunks = [
            self._tokenizer(texts[start : start + _AT_ONCE])
            for start in range(0, len(texts), _AT_ONCE)
        ]
        outputs = (self._runner.run({"tokens": tokens}) for tokens in chunks)
        return np.concatenate([each["text_features"] for each in outputs])

    @cached_property
    def _tokenizer(self) -> ClipTokenizer:
        return ClipTokenizer(self._file(self._prompts.merges).read_text(encoding="utf-8"))

    @cached_property
    def _runner(self) -> Runner:
        return open_graph(self._file(self._prompts.encoder), self._threads)

    def _file(self, name: str | None) -> Path:
        if name is None:
            raise RequestError(
                "This bundle has no text encoder, since its checkpoint had no text tower.",
                "Give the texts' features with --text-embeddings.",
            )
        return self._locate(name)
