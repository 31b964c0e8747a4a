"""A copy of the user's module that shares no state with it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphport.plugin import RequestError, brief, note
from graphport_torch._module.frames import calling_line
from graphport_torch._nested import tensors_in

_HOLDERS = (nn.Module, Tensor, FunctionType, MethodType, partial, dict, list, tuple, set)


def copied(module: nn.Module) -> nn.Module:
    """In evaluation mode, in float32 and on the CPU."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # what torch.compile has wrapped
    try:
        own = _deep_copy(module)
    except Exception as error:
        raise RequestError(
            f"The module cannot be copied. {brief(error)}",
            "Remove the attributes that copy.deepcopy cannot copy, such as open files and locks.",
        ) from error
    if module.training:
        note("The module is in training mode. A copy in evaluation mode is converted.")
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in own.parameters()):
        note(
            "The module's weights are taken as float32. For a lower precision, use the "
            "option precision."
        )
    return own.cpu().float().eval()


def _deep_copy(module: nn.Module) -> nn.Module:
    """deepcopy shares functions, so a copied lambda or hook would still call the original."""
    parts = list(_reachable(module))
    # deepcopy also refuses tensors that were computed, such as weight_norm's.
    memo: dict[int, Any] = {
        id(each): each.detach().clone()
        for each in parts
        if isinstance(each, Tensor) and each.grad_fn
    }
    functions = [each for each in parts if isinstance(each, FunctionType) and _captured(each)]
    cells = {id(cell): (cell, CellType()) for f in functions for cell in f.__closure__ or ()}
    for old in functions:
        closure = tuple(cells[id(cell)][1] for cell in old.__closure__ or ())
        memo[id(old)] = FunctionType(old.__code__, old.__globals__, old.__name__, None, closure)
    own = copy.deepcopy(module, memo)

    def twin(value: Any) -> Any:
        if id(value) in memo or isinstance(value, _HOLDERS):
            with suppress(Exception):  # it may hold what cannot be copied, and is then shared
                return copy.deepcopy(value, memo)
        return value

    for cell, new in cells.values():
        with suppress(ValueError):  # a variable that is not set yet
            new.cell_contents = twin(cell.cell_contents)
    for old in functions:
        function = memo[id(old)]
        function.__defaults__ = old.__defaults__ and tuple(map(twin, old.__defaults__))
        function.__kwdefaults__ = {k: twin(v) for k, v in (old.__kwdefaults__ or {}).items()}
        vars(function).update(vars(old))
    for each in memo.values():
        if isinstance(each, Tensor):
            each.requires_grad_(False)  # or one that is not registered could not be traced
    return own


def _captured(function: FunctionType) -> list[Any]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def _reachable(module: nn.Module) -> Iterator[Any]:
    pending: list[Any] = [module]
    seen = set()
    while pending:
        if not isinstance(value := pending.pop(), _HOLDERS) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, nn.Module):
            pending += vars(value).values()
        elif isinstance(value, FunctionType):
            pending += _captured(value)
        elif isinstance(value, MethodType):
            pending.append(value.__self__)
        elif isinstance(value, partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif not isinstance(value, Tensor):
            pending += value.values() if isinstance(value, dict) else value


class ForbidOriginal(TorchFunctionMode):
    """Stops a copy that still reaches the original, as through a global name, before it acts."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._theirs = {id(each) for each in (*module.parameters(), *module.buffers())}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if any(id(each) in self._theirs for _, each in tensors_in([args, kwargs])):
            raise RequestError(
                f"A copy of the module still uses the original's layers, at {calling_line()}",
                "Reach them through self, and not through a global name or another object.",
            )
        return func(*args, **kwargs or {})
