"""Finding the network's weights among all else that a training run saves."""

from __future__ import annotations

from typing import Any

from graphport.plugin import note
from graphport_torch._checkpoint.errors import SAVE_STATE_DICT, RefusalError, first_few, no_weights
from graphport_torch._checkpoint.pickles import Call, as_dict
from graphport_torch._checkpoint.tensors import is_tensor

_USUAL_KEYS = (
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "module",
    "net",
    "network",
    "params",
    "weights",
)


def find_state_dict(root: Any) -> dict[str, Call]:
    """The tensors to load, by key."""
    entries = _named_entries(root)
    state = _choose(entries)
    if not state:
        if module := next(filter(_is_module, (root, *entries.values())), None):
            raise RefusalError(
                f"is a whole pickled model ({module.name}), which only its own code can load",
                SAVE_STATE_DICT,
            )
        raise no_weights()
    if others := [key for key, value in state.items() if not is_tensor(value) and key != "meta"]:
        note(f"Left out entries of the checkpoint that are not tensors: {first_few(others)}.")
    return {key: value for key, value in state.items() if is_tensor(value)}


def _choose(entries: dict[str, Any]) -> dict[str, Any]:
    """The state dict among these entries, or the entries themselves. Empty if there is none."""
    found = {key: _named_entries(value) for key, value in entries.items() if key != "meta"}
    found = {key: inner for key, inner in found.items() if _has_weights(inner)}
    usual = ["state_dict"] if "state_dict" in found else [k for k in found if k in _USUAL_KEYS]
    if not usual and any(map(_is_module, entries.values())):
        return {}  # what lies beside a whole model is not its weights
    bare = any(map(is_tensor, entries.values()))
    if not found:
        return entries if bare else {}
    candidates = usual or [*found, *(["the top level"] if bare else [])]
    if len(candidates) > 1:
        raise RefusalError(
            f"holds several sets of weights: {', '.join(candidates)}",
            "Save the one to convert by itself, or under the key `state_dict`.",
        )
    [chosen] = candidates
    if others := [key for key in found if key != chosen]:
        note(f"Took the checkpoint's weights from `{chosen}`; it also holds {first_few(others)}.")
    return _choose(found[chosen])


def _has_weights(entries: dict[str, Any]) -> bool:
    """Whether this is a state dict, or has one under a usual key."""
    nested = (_named_entries(entries.get(key)) for key in _USUAL_KEYS)
    return any(is_tensor(value) for level in (entries, *nested) for value in level.values())


def _named_entries(node: Any) -> dict[str, Any]:
    return {key: value for key, value in (as_dict(node) or {}).items() if isinstance(key, str)}


def _is_module(node: Any) -> bool:
    return isinstance(node, Call) and "_modules" in (as_dict(node.state) or {})
