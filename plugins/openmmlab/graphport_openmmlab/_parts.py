"""What the loader hands to the code for each kind of model, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from graphport.plugin import Request, RequestError
from graphport_openmmlab._options import ResizeOptions
from graphport_openmmlab._pipeline.feed import Pipeline
from graphport_openmmlab._stack import CODEBASES


@dataclass(frozen=True)
class Built:
    """The codebase's own model, in evaluation mode. It gets its weights once it is described."""

    model: Any
    codebase: str
    config: Mapping[str, Any]
    #: The checkpoint's, which may tell of the data set.
    meta: Mapping[str, Any]
    request: Request

    @cached_property
    def pipeline(self) -> Pipeline:
        """The test pipeline and the data preprocessor."""
        return Pipeline(self.config, self.codebase, self.model, self.request.read(ResizeOptions))

    def blank(self, size: tuple[int, int]) -> Tensor:
        """An input of that height and width."""
        return torch.zeros(1, self.pipeline.preprocess.channels, *size)


@dataclass(frozen=True)
class Parts:
    """What the loader needs to know of one kind of model, in order to make a ``Model``."""

    task: str
    #: From the input to the raw outputs. The loader makes an exportable copy of it.
    network: nn.Module
    outputs: tuple[str, ...]
    #: The task's description, as JSON data.
    description: Mapping[str, Any]
    reference: Any
    class_count: int
    #: None: the names of the classes are looked up in the checkpoint and the config.
    labels: tuple[str, ...] | None = None
    #: Exportable replacements for modules that only this kind of model has, by "module.Class".
    swaps: Mapping[str, Callable[[Any], nn.Module]] = field(default_factory=dict)
    #: Starts of the checkpoint's keys that prediction never reads.
    unread: tuple[str, ...] = ()


def defined_in(cls: type, method: str) -> type | None:
    """The class that gives ``cls`` this method."""
    return next((parent for parent in cls.__mro__ if method in vars(parent)), None)


def require_known(part: object, method: str, known: Collection[str]) -> str:
    """The name of the class that gives ``part`` this method, if that is a known stock class."""
    owner = defined_in(type(part), method)
    if owner and owner.__name__ in known and owner.__module__.partition(".")[0] in CODEBASES:
        return owner.__name__
    raise RequestError(
        f"{type(part).__name__} predicts in a way that graphport does not know: "
        + (f"{owner.__name__} defines {method}." if owner else f"it has no {method}."),
        f"Supported are {', '.join(known)}, and subclasses that leave {method} as it is.",
    )
