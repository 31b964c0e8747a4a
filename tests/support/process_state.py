"""What a training process could notice of a conversion that ran in it."""

import builtins
import gc
import logging
import os
import pickle
import random
import sys
import warnings

import cv2  # noqa: F401  Its first import sets LD_LIBRARY_PATH.
import numpy as np
import torch

_WATCHED = {"collections", "cv2", "numpy", "torch", "torchvision", "yaml"}
#: Caches and counters, which Python and torch write on ordinary use.
_BOOKKEEPING = ("__slotnames__", "__warningregistry__", ".next_id", "_FakeScriptObject_cls")


class _Same:
    """Equal only to a wrapper of the very same object, or of the same text."""

    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        if not isinstance(other, _Same):
            return False
        texts = type(self.value) is type(other.value) is str
        return self.value == other.value if texts else self.value is other.value


def _is_openmmlab(name):
    return name.startswith("mm") and name != "mmap"


def snapshot():
    """The process's settings, and each attribute of the libraries' modules and classes."""
    state = {
        "environment": dict(os.environ),
        "sys.path": list(sys.path),
        "import function": builtins.__import__,
        "our finders": [each for each in sys.meta_path if "graphport" in each.__module__],
        "garbage collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "warnings": list(warnings.filters),
        "root logger": (logging.root.level, list(logging.root.handlers)),
        "torch.onnx logger": logging.getLogger("torch.onnx").level,
        "random": random.getstate(),
        "numpy random": pickle.dumps(np.random.get_state()),
        "torch random": torch.get_rng_state().tolist(),
        "grad mode": torch.is_grad_enabled(),
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "oneDNN": torch.backends.mkldnn.enabled,
        "fused attention": torch.backends.mha.get_fastpath_enabled(),
        "OpenMMLab's modules": sorted(filter(_is_openmmlab, sys.modules)),
    }
    for name, module in list(sys.modules.items()):
        if module and (name.partition(".")[0] in _WATCHED or _is_openmmlab(name)):
            state[f"module {name}"] = _attributes(name, module)
    return state


def _attributes(name, module):
    found = {}
    for key, value in vars(module).items():
        if issubclass(type(value), type(sys)):
            continue  # a submodule is added by its first import
        found[key] = _Same(value)
        if issubclass(type(value), type) and value.__module__ == name:
            found |= {f"{key}.{inner}": _Same(each) for inner, each in vars(value).items()}
            for inner, each in vars(value).get("_instance_dict", {}).items():
                found[f"{key} instance {inner}"] = _Same(each)
        elif type(value).__name__ == "Registry" and _is_openmmlab(name):
            for inner, each in (value.module_dict | value.children).items():
                found[f"{key}[{inner}]"] = _Same(each)
    return {key: value for key, value in found.items() if not key.endswith(_BOOKKEEPING)}


def changes(before):
    """What differs from a snapshot. Other libraries' modules may have been imported since."""
    after, changed = snapshot(), []
    for key, old in before.items():
        new = after.get(key)
        if isinstance(old, dict) and new is not None:
            changed += [f"{key}: {each}" for each in old | new if old.get(each) != new.get(each)]
        elif old != new:
            changed.append(key)
    return changed
