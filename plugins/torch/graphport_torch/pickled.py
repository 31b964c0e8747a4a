"""For a loader whose checkpoints hold whole objects, and not only weights. Nothing in them runs."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphport_torch._checkpoint.formats import Format, identify, reading
from graphport_torch._checkpoint.pickles import Call, Placeholder, as_dict, to_plain
from graphport_torch._checkpoint.readers import parse_legacy, parse_zip
from graphport_torch._checkpoint.tensors import describe_tensor, is_tensor

__all__ = ["Pickled", "Placeholder", "read_entries"]


@dataclass(frozen=True, eq=False, repr=False)
class Pickled:
    """An object, as the file describes it."""

    #: Of its class, or of the function that would make it, as in "torch.nn.modules.conv.Conv2d".
    name: str
    arguments: tuple[Any, ...]
    #: Its attributes, for most classes.
    state: Any


def read_entries(path: Path, keys: Collection[str]) -> dict[str, Any]:
    """Entries of the dict in a checkpoint, as built-in values, ``Pickled`` objects and names.

    Tensors are read-only numpy arrays. A class, a function or a reference back to an enclosing
    object is a ``Placeholder``.

    Args:
        path: A file that ``torch.save`` wrote.
        keys: The entries to read, where the file has them.
    """
    parse = parse_legacy if identify(path) is Format.LEGACY else parse_zip
    with reading(path):
        root, read_storages = parse(path)
        entries = {key: value for key, value in (as_dict(root) or {}).items() if key in keys}
        needed: set[str] = set()

        def plain(view: Callable[[Any], Any]) -> Any:
            def other(call: Call, convert: Callable[[Any], Any]) -> Any:
                if is_tensor(call):
                    return view(describe_tensor("a tensor", call))
                return Pickled(call.name, convert(call.args), convert(call.state))

            return to_plain(entries, other)

        plain(lambda tensor: needed.add(tensor.storage.key))
        data = read_storages(needed)
        return dict(plain(lambda tensor: tensor.view(data[tensor.storage.key])))
