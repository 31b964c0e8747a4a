"""Running a network with each of its modules in view, to find where a graph parts from it."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from graphport.plugin import Conversion, Layer, Tensors
from graphport_torch._module.flat import Flat
from graphport_torch._nested import tensors_in
from graphport_torch._state import reference_mode


def layers(conversion: Conversion, feeds: Tensors) -> list[Layer]:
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
