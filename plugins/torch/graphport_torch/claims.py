"""For the ``claim`` of a loader that knows its checkpoints by their keys."""

import weakref

from graphport.plugin import RequestError, Source
from graphport_torch._checkpoint import is_checkpoint, read_checkpoint

__all__ = ["checkpoint_keys"]

#: By identity: an equal source is another conversion's, and the file may have changed since.
_keys: dict[int, tuple[str, ...]] = {}


def checkpoint_keys(source: Source) -> tuple[str, ...]:
    """The keys of the source's weights, or none if it is no checkpoint. Loaders share one read."""
    if id(source) not in _keys:
        path = source.path
        weakref.finalize(source, _keys.pop, id(source), None)
        try:
            found = read_checkpoint(path).shapes if path and is_checkpoint(path) else ()
        except RequestError:
            _keys[id(source)] = ()  # one loader's objection is enough
            raise
        _keys[id(source)] = tuple(found)
    return _keys[id(source)]
