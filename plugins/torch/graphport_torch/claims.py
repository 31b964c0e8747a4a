"""For the ``claim`` of a loader that knows its checkpoints by their keys."""

import weakref

from graphport.plugin import Source
from graphport_torch._checkpoint import is_checkpoint, read_checkpoint

__all__ = ["checkpoint_keys"]

#: By identity: an equal source is another conversion's, and the file may have changed since.
_keys: dict[int, tuple[str, ...]] = {}


def checkpoint_keys(source: Source) -> tuple[str, ...]:
    """The keys of the source's weights, or none if it is no checkpoint. Loaders share one read."""
    if id(source) not in _keys:
        path = source.path
        keys = tuple(read_checkpoint(path).shapes) if path and is_checkpoint(path) else ()
        weakref.finalize(source, _keys.pop, id(source), None)
        _keys[id(source)] = keys
    return _keys[id(source)]
