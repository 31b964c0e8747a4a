"""The settings that trained weights depend on, and that their shapes do not show.

Official checkpoints hold configs of older releases, so keys are compared by what they mean.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from graphport_openmmlab._datasets import stated_names
from graphport_openmmlab._pipeline.steps import kind_of, pipeline_of

#: Arguments of any part of a model.
_ARGUMENTS = {
    *("style", "strides", "dilations", "align_corners", "num_classes", "reduce_zero_label"),
    *("featmap_strides", "point_strides", "point_base_scale", "anchor_scale", "finest_scale"),
    *("norm_on_bbox", "centerness_on_reg", "exp_on_reg", "angle_version", "base_edge_list"),
    *("target_means", "target_stds", "edge_swap", "proj_xy", "norm_factor", "normalizer"),
    *("scales", "ratios", "base_sizes", "octave_base_scale", "scales_per_octave"),
    *("center_offset", "offset", "centers", "scale_major", "min_sizes", "max_sizes"),
    *("basesize_ratio_range", "activation", "pre_norm", "simcc_split_ratio"),
}
_CLASSES_THAT_COUNT = {"anchor_generator", "prior_generator", "bbox_coder"}
_TRAINING = re.compile("train_cfg|test_cfg|init_cfg|auxiliary_head|data_preprocessor|loss(?!_cls)")
_SYNONYMS = {"Swish": "SiLU", "SyncBN": "BN", "MMSyncBN": "BN", "BN2d": "BN", "Hardswish": "HSwish"}


def trained_settings(codebase: str, config: Mapping[str, Any]) -> dict[str, Any]:
    # An older release may have had other defaults.
    defaults = _Defaults(None if "data" in config else codebase)
    found = dict(_of_part(config.get("model"), "model", defaults))
    found |= _normalisation(config, defaults)
    if names := stated_names(config):
        found["classes"] = [" ".join(name.replace("_", " ").split()) for name in names]
    return found


class _Defaults:
    """Fills in what a class takes where its config is silent."""

    def __init__(self, codebase: str | None) -> None:
        self._codebase = codebase

    def __call__(self, part: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(part)
        for parent in getattr(self._class_of(part), "__mro__", ()):
            if inspect.isfunction(made_by := vars(parent).get("__init__")):
                for name, each in inspect.signature(made_by).parameters.items():
                    if each.default is not each.empty:
                        values.setdefault(name, each.default)
        return values

    def _class_of(self, part: Mapping[str, Any]) -> Any:
        """Only a plain name is looked up: the registry would import a dotted one."""
        from mmengine.registry import MODELS, TASK_UTILS

        if self._codebase is None:
            return None
        scope = str(part.get("type")).rpartition(".")[0] or part.get("_scope_") or self._codebase
        for root in (MODELS, TASK_UTILS):
            for registry in (root.children.get(scope), root):
                if registry is not None and kind_of(part) in registry.module_dict:
                    return registry.module_dict[kind_of(part)]
        return None


def _of_part(part: Any, key: str, defaults: _Defaults) -> Iterator[tuple[str, Any]]:
    if isinstance(part, list | tuple):
        for index, each in enumerate(part):
            yield from _of_part(each, f"{key}.{index}", defaults)
    elif isinstance(part, Mapping):
        for name, value in defaults(part).items():
            place = f"{key}.{name}"
            if _TRAINING.match(str(name)):
                continue
            if name == "loss_cls" and isinstance(value, Mapping):  # it picks sigmoid or softmax
                if "use_sigmoid" in (loss := defaults(value)):
                    yield f"{place}.use_sigmoid", loss["use_sigmoid"]
            elif str(name).endswith(("act_cfg", "norm_cfg")):
                yield place, _layer(value)
            elif name in _ARGUMENTS and not isinstance(value, Mapping):
                yield place, value
            else:
                if name in _CLASSES_THAT_COUNT and isinstance(value, Mapping):
                    yield f"{place}.type", kind_of(value)
                yield from _of_part(value, place, defaults)


def _layer(value: Any) -> str:
    """An activation or a norm, without what only training or speed depends on."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_layer, value))
    if not isinstance(value, Mapping):
        return str(value)
    ignored = ("type", "_scope_", "inplace", "requires_grad", "momentum")
    settings = {
        k: v for k, v in sorted(value.items()) if k not in ignored and (k, v) != ("eps", 1e-5)
    }
    kind = _SYNONYMS.get(kind_of(value), kind_of(value))
    return f"{kind} {settings}" if settings else kind


def _normalisation(config: Mapping[str, Any], defaults: _Defaults) -> dict[str, Any]:
    """Nothing, where a config of an older release does not make it plain."""
    model = config.get("model")
    if isinstance(model, Mapping) and kind_of(model) == "MMDetWrapper":
        model = model.get("cfg")
    stated = model.get("data_preprocessor") if isinstance(model, Mapping) else None
    stated = stated or config.get("data_preprocessor")
    old = config.get("data")
    old = old.get("test") if isinstance(old, Mapping) else None
    steps = list(_steps(old.get("pipeline") if isinstance(old, Mapping) else pipeline_of(config)))
    if isinstance(stated, Mapping):
        values = defaults(stated)
    elif step := next((each for each in steps if kind_of(each) == "Normalize"), None):
        values = {"to_rgb": True, **step}
    elif steps and not {"data", "preprocess_cfg"} & config.keys():
        values = {}
    else:
        return {}
    swaps = any(values.get(name) for name in ("bgr_to_rgb", "rgb_to_bgr", "to_rgb"))
    loads_rgb = any(each.get("channel_order") == "rgb" for each in steps)
    return {
        "data_preprocessor.mean": _each_colour(values.get("mean"), 0),
        "data_preprocessor.std": _each_colour(values.get("std"), 1),
        "data_preprocessor.bgr_to_rgb": swaps != loads_rgb,
    }


def _steps(pipeline: Any) -> Iterator[Mapping[str, Any]]:
    for step in pipeline if isinstance(pipeline, list | tuple) else ():
        if isinstance(step, Mapping):
            yield step
            yield from _steps(step.get("transforms"))


def _each_colour(value: Any, neutral: float) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value or neutral]
    return values * 3 if len(values) == 1 else values
