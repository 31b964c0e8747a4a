"""Which detection heads are understood, and by which function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from graphport.plugin import RequestError
from graphport_vision import Decoding, Selection

# A method with one of these in its name takes part in prediction.
_PREDICTING = ("predict", "post_process", "_bbox_decode", "_decode_heatmap")


def _level_by_level(outputs: Sequence[Sequence[Any]]) -> list[Any]:
    return [each for level in zip(*outputs, strict=True) for each in level]


@dataclass(frozen=True)
class HeadParts:
    """How a detection head predicts: the decoding of its maps, and its thresholds and NMS."""

    decoding: Decoding
    selection: Selection
    #: From what the head's ``forward`` returns to the tensors that ``decoding.maps`` names. It is
    #: traced with the network. The default suits lists of scores, boxes and any factors.
    arrange: Callable[[Any], Sequence[Any]] = _level_by_level


#: Gets the head, and what its ``forward`` returns for a blank image.
Describe = Callable[[Any, Any], HeadParts]
_HEADS: dict[str, Describe] = {}


def register_head(class_path: str) -> Callable[[Describe], Describe]:
    """Decorate the function that tells graphport how a detection head predicts.

    The function gets the head and its outputs for a blank image, and returns ``HeadParts``. It also
    serves the subclasses that leave the head's way of predicting as it is.

    Args:
        class_path: Where the head's class is defined, as "module.Class".
    """

    def register(describe: Describe) -> Describe:
        _HEADS[class_path] = describe
        return describe

    return register


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def overridden(kind: type, parent: type) -> list[str]:
    """The methods of prediction in which a class differs from its ancestor."""
    names = [name for name in dir(parent) if any(word in name for word in _PREDICTING)]
    return [name for name in names if getattr(kind, name) != getattr(parent, name)]


def describer_of(kind: type) -> Describe:
    """The function that describes heads of this class. A new head may build on its parent's."""
    for ours in ("heads", "decoding_heads", "mask_heads", "rotated_heads"):
        import_module(f"{__package__}.{ours}")
    parent = next((each for each in kind.__mro__ if _path_of(each) in _HEADS), None)
    changed = overridden(kind, parent) if parent else []
    if parent is None or changed:
        why = f": it has its own {' and '.join(changed)}" if changed else ""
        names = dict.fromkeys(path.rpartition(".")[2] for path in _HEADS)
        raise RequestError(
            f"The head {kind.__name__} is not supported{why}.",
            f"Supported are heads that predict as one of these does: {', '.join(names)}. "
            "graphport_openmmlab.register_head adds another.",
        )
    return _HEADS[_path_of(parent)]
