"""Classes as types: from the dotted names of a pure-Python config to those of the registries."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

CODEBASES = ("mmdet", "mmyolo", "mmpretrain", "mmseg", "mmpose", "mmocr", "mmagic", "mmrotate")
#: Their classes are in the root registry, which every codebase sees.
_SHARED = ("mmcv", "mmengine")
LIBRARIES = (*CODEBASES, *_SHARED, "numpy", "torch", "torchvision")

_PLAIN_LAYERS = "Conv1d Conv2d ELU GELU LeakyReLU PReLU ReLU ReLU6 RReLU Sigmoid SiLU Tanh"
#: The layers of torch.nn that are registered. Another's name may mean a class of OpenMMLab's.
_LAYERS = {
    **{name: name for name in _PLAIN_LAYERS.split()},
    "BatchNorm1d": "BN1d",
    "BatchNorm2d": "BN",
    "BatchNorm3d": "BN3d",
    "GroupNorm": "GN",
    "Hardswish": "HSwish",
    "InstanceNorm1d": "IN1d",
    "InstanceNorm2d": "IN",
    "InstanceNorm3d": "IN3d",
    "LayerNorm": "LN",
    "ReflectionPad2d": "reflect",
    "ReplicationPad2d": "replicate",
    "SyncBatchNorm": "SyncBN",
    "ZeroPad2d": "zero",
}
#: OpenMMLab's classes that are not registered under their own names.
_REGISTERED_AS = {
    ("mmcv", "CARAFEPack"): "carafe",
    ("mmcv", "Conv2d"): "Conv",
    ("mmcv", "ConvAWS2d"): "ConvAWS",
    ("mmcv", "ConvWS2d"): "ConvWS",
    ("mmcv", "DeformConv2dPack"): "DCN",
    ("mmcv", "ModulatedDeformConv2dPack"): "DCNv2",
    ("mmcv", "PixelShufflePack"): "pixel_shuffle",
    ("mmcv", "SAConv2d"): "SAC",
    ("mmcv", "SyncBatchNorm"): "MMSyncBN",
    ("mmdet", "FrozenBatchNorm2d"): "FrozenBN",
    ("mmengine", "SyncBatchNorm"): "SyncBN",
    ("mmpretrain", "DALLEEncoder"): "DALL-E",
    ("mmpretrain", "LayerNorm2d"): "LN2d",
    ("mmpretrain", "SparseLayerNorm2D"): "SparseLN2d",
}


def is_type_key(key: object) -> bool:
    """Whether a class may stand under this key: ``type``, ``dataset_type``, ``resize_type``."""
    return isinstance(key, str) and key.endswith("type")


def looks_like_class(dotted: str) -> bool:
    in_cap_words = re.match("[A-Z].*[a-z]", dotted.rpartition(".")[2])
    return dotted.partition(".")[0] in LIBRARIES or bool(in_cap_words)


def is_class_at(key: object, dotted: str) -> bool:
    """Whether an imported name is a class here. ``color_type=cv2.IMREAD_COLOR`` is a constant."""
    return "." in dotted and is_type_key(key) and (key == "type" or looks_like_class(dotted))


def with_registered_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a config with the registries' names: ``"RTMDet"`` for ``"mmdet.models.RTMDet"``.

    Classes that the registries do not know keep their dotted names.

    Args:
        config: Its values. If it has no ``default_scope``, the copy gets that of its model's class.
    """
    scope = config.get("default_scope") or _codebase_of(config.get("model"))
    renamed: dict[str, Any] = _renamed(config, None, scope)
    return {**renamed, "default_scope": scope} if scope else renamed


def _codebase_of(model: Any) -> str | None:
    """That of its class. For a class of the user's own, that of most of its parts."""
    if not isinstance(model, Mapping):
        return None
    for part in ({"type": model.get("type")}, model):
        packages = (name.partition(".")[0] for name in _dotted_names(part))
        if counts := Counter(package for package in packages if package in CODEBASES):
            # A model in the text style belongs to no codebase that its parts come from.
            return counts.most_common(1)[0][0] if "." in str(model.get("type")) else None
    return None


def _is_dotted(key: object, value: object) -> bool:
    # One dot is a scope, as in "mmdet.Resize".
    return is_type_key(key) and isinstance(value, str) and value.count(".") > 1


def _dotted_names(part: Any) -> Iterator[str]:
    if isinstance(part, Mapping):
        yield from (value for key, value in part.items() if _is_dotted(key, value))
        part = list(part.values())
    if isinstance(part, list | tuple):
        for each in part:
            yield from _dotted_names(each)


def _renamed(value: Any, key: object, scope: object) -> Any:
    if isinstance(value, Mapping):
        inner = value.get("_scope_") or scope
        return {name: _renamed(each, name, inner) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_renamed(each, None, scope) for each in value)
    if not _is_dotted(key, value):
        return value
    package, *_, name = value.split(".")
    if value.startswith("torch.nn."):
        is_layer = value == f"torch.nn.{name}" or value.startswith("torch.nn.modules.")
        return _LAYERS.get(name, f"torch.nn.{name}") if is_layer else value
    name = _REGISTERED_AS.get((package, name), name)
    if package in _SHARED or (package in CODEBASES and package == scope):
        return name
    return f"{package}.{name}" if package in CODEBASES else value
