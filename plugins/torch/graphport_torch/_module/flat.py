"""A private copy of the user's module, behind plain tensors."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphport.plugin import RequestError, brief, note
from graphport_torch._module.copying import ForbidOriginal, copied
from graphport_torch._nested import Place, leaves, refilled, tensors_in
from graphport_torch._state import reference_mode


class Flat(nn.Module):
    """Wraps a module that takes and returns nested values, as one of plain tensors."""

    def __init__(self, module: nn.Module, call: tuple[Any, Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def nested(self, *tensors: Tensor) -> Any:
        # Copies, since a module may work in place.
        arguments, keywords = refilled(self.call, (each.clone() for each in tensors))
        return self.module(*arguments, **keywords)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor for _, tensor in tensors_in(self.nested(*tensors)))


class FlatModule:
    """``inputs`` and ``outputs`` are the example's tensors, under names made from their places."""

    def __init__(self, module: nn.Module, example: Any) -> None:
        call = _as_call(example)
        given = [(place, _plain(tensor)) for place, tensor in tensors_in(call)]
        if not given:
            raise RequestError(
                "example_inputs holds no tensor.", "Give what the module is called with."
            )
        if constants := [p for p, leaf in leaves(call) if not isinstance(leaf, Tensor | None)]:
            listed = ", ".join(_input_names(module, constants))
            note(f"These inputs are not tensors, and keep the example's values: {listed}.")
        self.network = Flat(copied(module), call).eval()
        tensors = [tensor for _, tensor in given]
        self.inputs = dict(zip(_input_names(module, [p for p, _ in given]), tensors, strict=True))
        result = self._first_result(module, tensors)
        found = tensors_in(result)
        names = [_name(("output", *p) if not p or p[0].isdigit() else p) for p, _ in found]
        names = _unique(["output"] if names == ["output_0"] else names, taken=list(self.inputs))
        self.outputs = dict(zip(names, (tensor for _, tensor in found), strict=True))

    def _first_result(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        try:
            with reference_mode(), ForbidOriginal(module):
                result, again = self.network.nested(*tensors), self.network(*tensors)
        except RequestError:
            raise
        except Exception as error:
            raise RequestError(
                f"The module cannot be called with example_inputs. {brief(error)}",
                "Give a tensor, a tuple of its arguments, or a dict of its keywords.",
            ) from error
        found = tensors_in(result)
        others = [leaf for _, leaf in leaves(result) if not isinstance(leaf, Tensor | None)]
        if others or not found:
            what = type(others[0]).__name__ if others else "no tensor"
            raise RequestError(
                f"The module returns {what}, and a graph can return only tensors.",
                "Wrap it in a module that returns tensors, alone or in tuples and dicts.",
            )
        for (_, first), second in zip(found, again, strict=True):
            if first.shape != second.shape or not np.allclose(first, second, equal_nan=True):
                raise RequestError(
                    "The module gives other results each time, so nothing could be verified.",
                    "Make its noise or its state an input.",
                )
        return result


def _as_call(example: Any) -> tuple[Any, Any]:
    if isinstance(example, Mapping):
        return (), {name: _as_tensor(value) for name, value in example.items()}
    several = type(example) in (tuple, list)
    return tuple(map(_as_tensor, example if several else [example])), {}


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype != torch.float32:
        note("The example's floats are taken as float32.")
        return tensor.float()
    return tensor


def _input_names(module: nn.Module, places: Sequence[Place]) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # as for a TorchScript module
        parameters = {}.values()
    own = {str(n): p.name for n, p in enumerate(parameters) if p.kind < p.VAR_POSITIONAL}
    # A place starts with 0 for the arguments, and with 1 for the keywords.
    firsts = [own.get(p[1], f"input_{p[1]}") if p[0] == "0" else p[1] for p in places]
    return _unique([_name((first, *p[2:])) for first, p in zip(firsts, places, strict=True)], [])


def _name(place: Place) -> str:
    return re.sub(r"\W", "_", "_".join(place))


def _unique(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    known = list(taken)
    for name in names:
        while name in known:
            name += "_out" if name in taken else "_"
        known.append(name)
    return known[len(taken) :]
