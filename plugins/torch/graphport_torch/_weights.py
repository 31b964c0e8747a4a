"""Building a network from a user's files: limits on its size, and strict loading of weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from graphport.plugin import RequestError
from graphport_torch._checkpoint import Checkpoint
from graphport_torch._checkpoint.formats import first_few

_MOST_LAYERS, _MOST_GIB = 20_000, 4


@contextmanager
def limited_network(origin: str) -> Iterator[None]:
    """Refuse a network of too many layers or weights, while a ``with`` block builds it.

    Args:
        origin: What messages call the config that describes the network.
    """
    from torch.nn.modules import module

    thread, layers, size = threading.get_ident(), 0, 0
    refusals: list[RequestError] = []

    def count(owner: Any, name: str, part: Any) -> None:
        nonlocal layers, size
        if threading.get_ident() != thread or part is None:
            return
        layers += isinstance(part, module.Module)
        if not isinstance(part, module.Module):
            size += part.size().numel() * part.element_size()
        if size > _MOST_GIB * 2**30:
            cause = f"The weights of {origin} take over {_MOST_GIB} GiB, the limit."
            fix = "Check its widths."
        elif layers > _MOST_LAYERS:
            cause = f"The network of {origin} has over {_MOST_LAYERS:,} layers, the limit."
            fix = "Check its depth."
        else:
            return
        refusals.append(RequestError(cause, fix))
        raise refusals[-1]

    try:
        with (
            module.register_module_module_registration_hook(count),
            module.register_module_parameter_registration_hook(count),
            module.register_module_buffer_registration_hook(count),
        ):
            yield
    finally:
        if refusals:  # a codebase may have wrapped it in an error of its own
            raise refusals[0] from None


if TYPE_CHECKING:
    import torch

_Shape = tuple[int, ...]
_Advise = Callable[[str, _Shape, _Shape], str | None]

_CHECK_CONFIG = (
    "Check that the config or model name is the one that these weights were trained with."
)


def load_weights(
    module: torch.nn.Module,
    checkpoint: Checkpoint,
    *,
    ignore: Callable[[str], bool] | None = None,
    advise: _Advise | None = None,
) -> str:
    """Load all of a module's weights or none, and return a sentence for the manifest.

    Args:
        module: The network to load into.
        checkpoint: Its weights.
        ignore: Accepts the keys of the checkpoint that the module may lack.
        advise: For a shape that differs, gets the key, the checkpoint's shape and the module's. It
            returns the user's next step, or None.
    """
    # Filling in the module's own state dict keeps its version marks. Without them, modules take
    # the keys for those of an old release and rename them.
    state = module.state_dict(keep_vars=True)
    ignored = {key for key in checkpoint.shapes if key not in state and ignore and ignore(key)}
    _check_fit(checkpoint, state, ignored, advise)
    values = {
        key: _convert(checkpoint, key, state[key]) for key in state if key in checkpoint.shapes
    }
    _check_ties(checkpoint, state, values)
    state.update(values)
    module.load_state_dict(state)
    loaded = f"{len(values)} tensor{'' if len(values) == 1 else 's'} loaded"
    if ignored:
        return f"{loaded}, none missing, {len(ignored)} ignored that the network does not read"
    return f"{loaded}, none missing or left over"


def _check_fit(
    checkpoint: Checkpoint,
    state: Mapping[str, torch.Tensor],
    ignored: set[str],
    advise: _Advise | None,
) -> None:
    saved = checkpoint.shapes
    mismatches = [
        (key, shape, tuple(state[key].shape))
        for key, shape in saved.items()
        if key in state and shape != state[key].shape
    ]
    problems = {
        "of another shape": [
            f"{key} ({list(theirs)} in the checkpoint, {list(ours)} in the network)"
            for key, theirs, ours in mismatches
        ],
        # Only training reads that counter, and old checkpoints lack it.
        "missing from the checkpoint": [
            key
            for key in state
            if key not in saved and key.rpartition(".")[2] != "num_batches_tracked"
        ],
        "not in the network": [key for key in saved if key not in state and key not in ignored],
    }
    lines = [f"  {len(keys)} {what}: {first_few(keys)}" for what, keys in problems.items() if keys]
    if lines:
        advice = (advise(*mismatch) for mismatch in mismatches) if advise else ()
        raise RequestError(
            "\n".join([f"The weights in {checkpoint.path} do not fit the network.", *lines]),
            next(filter(None, advice), _CHECK_CONFIG),
        )


def _convert(checkpoint: Checkpoint, key: str, target: torch.Tensor) -> torch.Tensor:
    """The saved value in the target's dtype, which is where an overflow would show."""
    import torch

    array = checkpoint.weights[key]
    # torch takes neither read-only arrays nor numpy's bfloat16; astype copies.
    array = array.astype("float32" if array.dtype.name == "bfloat16" else array.dtype)
    value = torch.from_numpy(array).to(target.dtype)
    # A buffer may hold infinity on purpose, as attention masks do.
    if value.isnan().any() or (isinstance(target, torch.nn.Parameter) and value.isinf().any()):
        raise RequestError(
            f"{checkpoint.path} holds NaN or infinity in {key}.",
            "Training diverged, or the weights overflowed when saved. Use another checkpoint.",
        )
    return value


def _check_ties(
    checkpoint: Checkpoint, state: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]
) -> None:
    """Where layers share a tensor, the last value loaded would silently replace the others."""
    first_keys: dict[int, str] = {}
    for key, value in values.items():
        first = first_keys.setdefault(id(state[key]), key)
        if first != key and not value.equal(values[first]):
            raise RequestError(
                f"{first} and {key} are shared in the network but differ in {checkpoint.path}.",
                _CHECK_CONFIG,
            )
