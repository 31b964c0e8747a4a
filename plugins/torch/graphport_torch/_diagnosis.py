"""Instrumented runs of a network: each layer's outputs, and its sensitivity to rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphport.plugin import Conversion, Layer, Tensors
from graphport_torch._module.flat import Flat
from graphport_torch._nested import tensors_in
from graphport_torch._state import reference_mode


def layers(conversion: Conversion, feeds: Tensors) -> list[Layer]:
    """Run the network and record each module, to find where a graph diverges from it."""
    network = conversion.model.network
    # The name of a wrapper's only child would stand before every other.
    children = list(network.children())
    wraps = isinstance(network, Flat) or type(network).__name__.startswith("_")
    root = children[0] if len(children) == 1 and wraps else network
    ended: list[Layer] = []
    started: list[list[Any]] = []

    def arrays(value: Any) -> list[Any]:
        """Copies, as later layers may work in place."""
        return [tensor.detach().numpy().copy() for _, tensor in tensors_in(value)]

    def start(module: Any, inputs: Any) -> None:
        started.append(arrays(inputs))

    def end(name: str, module: Any, inputs: Any, outputs: Any) -> None:
        ended.append(Layer(name, type(module).__name__, started.pop(), arrays(outputs)))

    with ExitStack() as hooks, reference_mode():
        for name, module in root.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(start))
                hooks.enter_context(module.register_forward_hook(partial(end, name)))
        outputs = network(*(torch.tensor(each) for each in feeds.values()))
    return [*ended, Layer("", type(root).__name__, list(feeds.values()), arrays(outputs))]


#: Eight steps of a float32. A sum of some thousand products is off by about half of that.
_SIZE = 2**-20
_SUMS = {
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *("linear", "matmul", "__matmul__", "bmm", "einsum", "scaled_dot_product_attention"),
}


class RoundingNoise(TorchFunctionMode):
    """Adds larger rounding errors than a network's own, to show how it amplifies them.

    It acts in this thread alone, and leaves the global random numbers as they are.
    """

    def __init__(self) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(0)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _SUMS and result.dtype == torch.float32:
            noise = torch.empty_like(result).uniform_(-_SIZE, _SIZE, generator=self._random)
            return result.addcmul_(result, noise)
        resized = func is functional.interpolate and (kwargs or {}).get("mode") == "bilinear"
        if resized and result.dtype == torch.float32:
            # float32 places a pixel of a long side only to 1e-4, and each runtime rounds that
            # in its own way. The exact places show how much it matters.
            for part, exact in zip(args[0].split(8, 1), result.split(8, 1), strict=True):
                exact.copy_(func(part.double(), *args[1:], **kwargs or {}))
        return result
