"""Importing ultralytics with its telemetry and installs off, and without a trace in the process."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from graphport.plugin import UnavailableError, install_line, scratch_folder
from graphport_torch import patched, preserved_state

_SWITCHES = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
#: Our own import of it. It is offline, so a caller who imports ultralytics later gets another.
_private: dict[str, ModuleType] = {}


def check() -> None:
    with isolated():
        pass


@contextmanager
def isolated() -> Iterator[None]:
    if find_spec("ultralytics") is None:
        raise UnavailableError(
            "ultralytics is not installed.", f"Install it: {install_line('ultralytics')}"
        )
    with preserved_state(), ExitStack() as stack:
        if "ultralytics" not in sys.modules:
            stack.callback(_set_aside)
            sys.modules.update(_private)
        with _undoing_changes(), scratch_folder() as settings:
            os.environ.update(_SWITCHES, YOLO_CONFIG_DIR=str(settings))
            import_module("ultralytics.nn.tasks")
        # The caller's own import may be online. Only its trainers and predictors send events.
        checks = import_module("ultralytics.utils.checks")
        stack.enter_context(patched(vars(checks), {"AUTOINSTALL": False}))
        stack.enter_context(patched(vars(logging.getLogger("ultralytics")), {"disabled": True}))
        yield


def _set_aside() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "ultralytics"]:
        _private[name] = sys.modules.pop(name)


@contextmanager
def _undoing_changes() -> Iterator[None]:
    """Its import replaces functions of other libraries, and changes their settings."""
    import cv2
    import numpy as np
    import torch  # first, or it would get the one thread that ultralytics asks for
    from PIL import Image

    replaced = {torch: ("save",), Image: ("open",), cv2: ("imread", "imwrite", "imshow")}
    with ExitStack() as undo:
        for module, names in replaced.items():
            undo.enter_context(patched(vars(module), {n: getattr(module, n) for n in names}))
        printing = vars(torch._tensor_str.PRINT_OPTS)
        undo.callback(printing.update, dict(printing))
        undo.callback(printing.clear)
        undo.callback(os.environ.update, dict(os.environ))
        undo.callback(os.environ.clear)
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        undo.enter_context(np.printoptions())
        undo.enter_context(warnings.catch_warnings())
        yield
