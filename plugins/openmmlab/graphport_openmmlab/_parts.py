"""What the loader hands to the code for each kind of model, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn

from graphport_vision import Canvas, Preprocess, SizeRule


@dataclass(frozen=True)
class Built:
    """The codebase's own model, in evaluation mode and with its weights."""

    model: Any
    codebase: str
    config: Mapping[str, Any]
    #: Derived from the test pipeline and the data preprocessor.
    preprocess: Preprocess
    size_rule: SizeRule
    #: Runs that pipeline and preprocessor on a BGR image: the input, and its data samples.
    prepare: Callable[[NDArray[Any], Canvas], tuple[Tensor, list[Any]]]


@dataclass(frozen=True)
class Parts:
    task: str
    #: From the input to the raw outputs. The loader makes an exportable copy of it.
    network: nn.Module
    outputs: tuple[str, ...]
    #: The task's description, as JSON data.
    description: Mapping[str, Any]
    reference: Any
    class_count: int
