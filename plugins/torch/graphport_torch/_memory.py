"""How much memory a network needs, found by running it on tensors that have no data."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphport.plugin import Plan, TensorSpec
from graphport_onnx.memory import require_memory


def require_room(network: nn.Module, plan: Plan) -> None:
    weights = sum(map(_bytes, (*network.parameters(), *network.buffers())))
    require_memory(plan, weights, partial(_activations, network))


def _activations(network: nn.Module, inputs: Sequence[TensorSpec]) -> int:
    tally, stand_ins = _Tally(), {id(each): each.to("meta") for each in network.buffers()}
    stand_ins |= {id(p): nn.Parameter(p.to("meta"), False) for p in network.parameters()}
    # Code that needs values ends the run. What was held until then is still a lower bound.
    with suppress(Exception), torch.no_grad():
        twin = copy.deepcopy(network, stand_ins)  # a module may keep what it has computed
        kinds = ((spec.shape_at({}), getattr(torch, spec.dtype)) for spec in inputs)
        with tally:
            twin(*(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds))
    return tally.peak


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class _Tally(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_meta and result._base is None:
            self._alive[id(result)] = result
            self.peak = max(self.peak, sum(map(_bytes, self._alive.values())))
        return result
