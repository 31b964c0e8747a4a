"""Running a network as the reference for verification."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def reference_mode() -> Iterator[None]:
    """No gradients, and PyTorch's more exact CPU kernels.

    Against float64, oneDNN's convolutions put a trained SCRFD 2.5G off by 7e-5 of a map's peak,
    which is most of the tolerance. PyTorch's own are off by 1e-5, at twice the time.
    """
    import torch

    onednn: Any = torch.backends.mkldnn
    enabled, onednn.enabled = onednn.enabled, False
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of deprecations inside the model's own code
            yield
    finally:
        onednn.enabled = enabled
