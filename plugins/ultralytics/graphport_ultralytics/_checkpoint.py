"""An Ultralytics checkpoint as data, and its network from the installed library's classes.

The network is rebuilt from the pickled tree of layers, and not from its yaml. So it has the
settings and the widths that it was saved with, pruned or not, and the yaml is never evaluated.
Each layer is an empty instance of a known class, which gets only numbers, text and tensors.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ultralytics
from torch import nn
from ultralytics.nn import modules, tasks

from graphport.plugin import RequestError
from graphport_torch.pickled import Pickled, Placeholder, read_entries
from graphport_ultralytics._yolov5 import AnchorHead

#: ultralytics still has these layers of the older YOLOv5 repository, with the same parts.
_OF_YOLOV5 = "Conv DWConv Focus Concat Bottleneck BottleneckCSP C3 C3x C3TR C3Ghost SPP SPPF"
_OF_YOLOV5 += " GhostConv GhostBottleneck TransformerBlock TransformerLayer"
_RENAMED: dict[str, type[nn.Module]] = {
    **{f"models.common.{name}": getattr(modules, name) for name in _OF_YOLOV5.split()},
    "models.yolo.Model": tasks.DetectionModel,
    "models.yolo.DetectionModel": tasks.DetectionModel,
    "models.yolo.Detect": AnchorHead,
    "ultralytics.nn.tasks.YOLOv10DetectionModel": tasks.DetectionModel,
    "ultralytics.nn.modules.block.Silence": nn.Identity,
}
_LAYERS = re.compile(r"(torch\.nn\.modules|ultralytics\.nn\.modules|torchvision\.(models|ops))\b")
#: What the layers cache, and what only training or saving reads.
_UNUSED = re.compile(r"shapes?|_non_persistent_buffers_set|.*hook.*")
_USUAL_SIDE = 640


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    #: In float32, and in evaluation mode.
    network: Any
    #: The model's own attributes, as data.
    attributes: Mapping[str, Any]
    training: Mapping[str, Any]

    @property
    def head(self) -> Any:
        return self.network.model[-1]

    def size(self, usual: int = _USUAL_SIDE, multiple: int = 1) -> tuple[int, int]:
        """The height and width that it was trained at."""
        given = self.training.get("imgsz") or usual
        sides = list(given) if isinstance(given, list | tuple) else [given]
        if len(sides) > 2 or not all(isinstance(side, int) and side > 0 for side in sides):
            raise RequestError(f"{self.path} has the imgsz {given!r}.", "Save the model again.")
        height, width = (-(-side // multiple) * multiple for side in (sides[0], sides[-1]))
        return height, width

    @property
    def names(self) -> tuple[str, ...]:
        names = self.attributes.get("names") or ()
        if isinstance(names, dict):
            by_number = {str(key): name for key, name in names.items()}
            if by_number.keys() != set(map(str, range(len(names)))):
                raise RequestError(
                    f"The classes of {self.path} are not numbered from 0 to {len(names) - 1}.",
                    "Correct model.names, and save the model again.",
                )
            names = [by_number[str(label)] for label in range(len(names))]
        return tuple(map(str, names)) if isinstance(names, list | tuple) else ()

    def labels(self, classes: int) -> tuple[str, ...]:
        if self.names and len(self.names) != classes:
            raise RequestError(
                f"{self.path} names {len(self.names)} classes, and its network has {classes}.",
                "Correct model.names, and save the model again.",
            )
        return self.names or tuple(map(str, range(classes)))

    @property
    def channels(self) -> int:
        first = next(each for each in self.network.modules() if isinstance(each, nn.Conv2d))
        channels: int = first.in_channels // (
            4 if type(self.network.model[0]) is modules.Focus else 1
        )
        if channels not in (1, 3):
            raise RequestError(
                f"{self.path} takes images of {channels} channels, and graphport reads 1 or 3.",
                "Export it to ONNX with ultralytics, and convert that file with --loader onnx.",
            )
        return channels


def read(path: Path) -> Checkpoint:
    entries = read_entries(path, ("model", "ema", "train_args", "opt", "modelopt"))
    model = entries.get("ema") or entries.get("model")
    if not (isinstance(model, Pickled) and isinstance(model.state, dict)):
        raise RequestError(
            f"{path} has no model under the key `model` or `ema`.",
            "Give a file that ultralytics saved, such as best.pt.",
        )
    if entries.get("modelopt"):
        raise RequestError(
            f"{path} is from quantization-aware training, whose ranges only ultralytics can read.",
            "Export it to ONNX with ultralytics, and convert that file.",
        )
    _refuse_code_in_yaml(model.state.get("yaml"), path)
    network = _Builder(path).module(model, "model", whole=True).eval()
    training = entries.get("train_args") or entries.get("opt")
    return Checkpoint(path, network, model.state, training if isinstance(training, dict) else {})


class _Builder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._built: dict[int, nn.Module] = {}

    def module(self, pickled: Any, place: str, whole: bool = False) -> nn.Module:
        """Layers may share a part. ``whole`` marks the model, which has training's state too."""
        if id(pickled) not in self._built:
            kind = self._class(pickled, place, whole)
            self._built[id(pickled)] = self._instance(kind, pickled.state, place, whole)
        return self._built[id(pickled)]

    def _class(self, pickled: Any, place: str, whole: bool) -> type[nn.Module]:
        name = getattr(pickled, "name", type(pickled).__name__)
        package, _, own = name.rpartition(".")
        if package.startswith("torchvision."):
            import_module("torchvision.models")
        known = package == tasks.__name__ if whole else _LAYERS.match(package)
        kind = _RENAMED.get(name) or (known and vars(sys.modules.get(package, sys)).get(own))
        is_layer = isinstance(kind, type) and issubclass(
            kind, tasks.BaseModel if whole else nn.Module
        )
        if not (is_layer and isinstance(getattr(pickled, "state", None), dict)):
            raise RequestError(
                f"{self._path} has a {name} at {place}, which is no layer of torch or of "
                f"ultralytics {ultralytics.__version__}.",
                "If a newer ultralytics trained it, upgrade that. If the layer is your own, load "
                "the model with your code, export it to ONNX, and convert that file.",
            )
        assert isinstance(kind, type)
        return kind

    def _instance(self, kind: Any, state: dict[str, Any], place: str, whole: bool) -> nn.Module:
        if state.get("_forward_hooks") or state.get("_forward_pre_hooks"):
            raise RequestError(
                f"{self._path} has a hook at {place}, which is pickled code.",
                "Remove it and save the model again. If it is from torch.nn.utils.prune, call "
                "prune.remove on each layer, which keeps the pruning.",
            )
        module: nn.Module = kind.__new__(kind)
        values = vars(nn.Module())
        for name, value in state.items():
            if name in ("_parameters", "_buffers", "_modules"):
                values[name] = dict(self._parts(name, value, place, whole))
            elif name == "forward" and _names_method(value, "forward_fuse"):
                values[name] = module.forward_fuse
            elif _UNUSED.fullmatch(name) or (whole and not _is_plain(value) and name != "forward"):
                continue
            elif _is_plain(value):
                values[name] = _with_tensors(value)
            else:
                raise RequestError(
                    f"{self._path} has pickled code at {place}.{name} "
                    f"({getattr(value, 'name', 'in a list or a dict')}), and graphport runs none.",
                    "If you trust the file, export it to ONNX with ultralytics, and convert that.",
                )
        module.__setstate__(values)
        return module

    def _parts(self, group: str, parts: Any, place: str, whole: bool) -> Iterator[tuple[str, Any]]:
        for name, part in parts.items():
            inner = name if whole else f"{place}.{name}"
            if part is None:
                yield name, None
            elif group == "_modules":
                if not whole or name == "model":  # and no loss or text encoder
                    yield name, self.module(part, inner)
            elif not isinstance(part, np.ndarray) or not np.isfinite(part).all():
                raise RequestError(
                    f"{self._path} holds NaN, infinity or no numbers in {inner}.",
                    "Training diverged, or the weights overflowed when saved. Use another file.",
                )
            else:
                tensor = _with_tensors(part)
                yield name, tensor if group == "_buffers" else nn.Parameter(tensor, False)


def _names_method(value: Any, name: str) -> bool:
    """Fusing a layer sets its ``forward`` to another of its methods, bound or static."""
    if isinstance(value, Placeholder):
        return value.name.endswith(f".{name}")
    is_lookup = isinstance(value, Pickled) and value.name == "builtins.getattr"
    return is_lookup and value.arguments[1:] == (name,)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, Pickled | Placeholder)


def _with_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "SU":
        whole = value.dtype.kind in "biu"
        return torch.from_numpy(np.array(value, value.dtype if whole else np.float32, order="C"))
    return type(value)(map(_with_tensors, value)) if isinstance(value, list | tuple) else value


def _refuse_code_in_yaml(yaml: Any, path: Path) -> None:
    """ultralytics would evaluate these texts if the model were trained further."""
    if not isinstance(yaml, dict):
        return
    rows = [row for part in ("backbone", "head") for row in yaml.get(part) or ()]
    names = [row[2] for row in rows if isinstance(row, list | tuple) and len(row) > 2]
    strange = [name for name in names if not _is_layer_name(name)]
    if (activation := yaml.get("activation")) and not _is_activation(str(activation)):
        strange.append(activation)
    if strange:
        raise RequestError(
            f"The yaml in {path} has {str(strange[0])[:80]!r}, which is no known layer.",
            "Do not load this file anywhere unless you trust it. If the layer is your own, "
            "export the model to ONNX with your code, and convert that file.",
        )


def _is_layer_name(name: Any) -> bool:
    *package, own = str(name).split(".")
    if package == ["torchvision", "ops"]:
        return own.isidentifier()
    found = vars(nn if package else tasks).get(own) or vars(modules).get(own)
    is_class = isinstance(found, type) and issubclass(found, nn.Module)
    return package in ([], ["nn"], ["torch", "nn"]) and (is_class or own == "Silence")


def _is_activation(text: str) -> bool:
    name, _, arguments = text.strip().partition("(")
    try:
        ast.literal_eval("(" + re.sub(r"\w+\s*=", "", arguments))
    except (ValueError, SyntaxError):
        return False
    return _is_layer_name(name)
