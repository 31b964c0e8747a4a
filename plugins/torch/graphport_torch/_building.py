"""Keeping a network that a user's config describes within bounds while it is built."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphport.plugin import RequestError

_MOST_LAYERS, _MOST_GIB = 20_000, 4


@contextmanager
def limited_network(origin: str) -> Iterator[None]:
    """Refuse a network of too many layers or weights, before its memory is filled."""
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
            fix = "Check its widths. A model that large does not fit in one ONNX file."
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
