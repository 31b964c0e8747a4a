"""Loading a checkpoint into a network, strictly."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from graphport.plugin import RequestError
from graphport_torch._checkpoint import Checkpoint
from graphport_torch._checkpoint.errors import first_few

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
Advise = Callable[[str, Shape, Shape], str | None]

_CHECK_CONFIG = (
    "Check that the config or model name is the one that these weights were trained with."
)


def load_weights(
    module: torch.nn.Module,
    checkpoint: Checkpoint,
    *,
    ignore: Callable[[str], bool] | None = None,
    advise: Advise | None = None,
) -> str:
    """Load all of the module's weights or none, and return a sentence for the manifest.

    ``ignore`` accepts keys of the checkpoint that the module may lack. For a shape that differs,
    ``advise(key, checkpoint_shape, network_shape)`` may give the user's next step.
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
    advise: Advise | None,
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
