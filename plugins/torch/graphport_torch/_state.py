"""The settings of the whole process that a conversion needs, and putting the caller's back."""

from __future__ import annotations

import copy
import random
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

#: Two threads that save and restore one setting at the same time can leave the wrong value.
_converting = threading.RLock()


@contextmanager
def preserved_state() -> Iterator[None]:
    """The ``Loader.context`` of a loader that builds or runs PyTorch modules.

    Inside it, PyTorch computes in float32 on the CPU, whatever the caller's defaults are.
    Afterwards those defaults are back, and so is the state of the random generators of PyTorch,
    NumPy and Python. Threads enter it one at a time.
    """
    import numpy as np

    with _converting, ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):  # or else the caller has set nothing in it
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            restore.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            restore.enter_context(torch.autocast("cpu", enabled=False))
            if torch.empty(0).device.type != "cpu":
                restore.enter_context(torch.device("cpu"))
        yield


@contextmanager
def reference_mode() -> Iterator[None]:
    """Run a network as the reference for verification: no gradients, and exact CPU kernels.

    Against float64, oneDNN's convolutions put a trained SCRFD 2.5G off by 7e-5 of a map's largest
    value, which is most of the tolerance. PyTorch's own are off by 1e-5, at twice the time.
    """
    import torch

    from graphport_torch._convolution import conv2d_in_bands

    onednn: Any = torch.backends.mkldnn
    in_bands = patched(vars(torch.nn.functional), {"conv2d": conv2d_in_bands})
    enabled, onednn.enabled = onednn.enabled, False
    try:
        with torch.no_grad(), in_bands, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of deprecations inside the model's own code
            yield
    finally:
        onednn.enabled = enabled


@contextmanager
def patched(target: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """Set entries for the length of a ``with`` block, and then put back what was there.

    Args:
        target: What to change, such as ``os.environ``, ``sys.modules`` or ``vars(module)``.
        values: The entries to set. Other entries of ``target`` are left alone.
    """
    before = {key: target[key] for key in values if key in target}
    target.update(values)
    try:
        yield
    finally:
        target.update(before)
        for key in values.keys() - before.keys():
            target.pop(key, None)


def altered(module: Any, **attributes: Any) -> Any:
    """A view of a module with other methods or settings. It shares all else, and the weights.

    Args:
        module: It stays as it is.
        **attributes: What the view has in place of the module's own.
    """
    view = copy.copy(module)
    vars(view).update(attributes)
    return view
