"""For loaders of models that take text prompts: reading them, and CLIP's tokenizer."""

from graphport_vision._prompts.texts import (
    Texts,
    read_features,
    read_texts,
    require_one_each,
    unit_length,
)
from graphport_vision._prompts.tokenizer import ClipTokenizer

__all__ = [
    "ClipTokenizer",
    "Texts",
    "read_features",
    "read_texts",
    "require_one_each",
    "unit_length",
]
