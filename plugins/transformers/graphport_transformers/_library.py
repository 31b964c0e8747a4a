"""Using transformers quietly, and with nothing fetched but the model's own files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from graphport_torch import patched, preserved_state

# transformers can replace layers with compiled kernels that it downloads.
_SWITCHES = {"HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}
_SWITCHES |= {"TRANSFORMERS_DISABLE_TORCH_CHECK": "1"}  # assertions have no form in ONNX


@contextmanager
def offline() -> Iterator[None]:
    with preserved_state(), patched(os.environ, _SWITCHES), ExitStack() as restore:
        from transformers.utils import logging

        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        restore.enter_context(patched(vars(logging), {"_tqdm_active": False}))
        yield


@contextmanager
def no_downloads() -> Iterator[None]:
    """A config can name a backbone on the hub."""
    from huggingface_hub import constants

    with patched(vars(constants), {"HF_HUB_OFFLINE": True}):
        yield
