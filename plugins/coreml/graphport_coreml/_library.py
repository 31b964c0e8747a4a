"""What coremltools can do on this machine."""

from __future__ import annotations

import logging
import platform
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

from graphport.plugin import Availability, Request, install_line


def import_tools() -> Any:
    # It warns of each library that is newer than its own tests, and of not being on a Mac.
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    return import_module("coremltools")


def availability(request: Request) -> Availability:
    fix = install_line("coreml")
    if not find_spec("coremltools"):
        detail = "coremltools is not installed."
        return Availability(can_compile=False, can_run=False, detail=detail, fix=fix)
    on_a_mac = platform.system() == "Darwin"
    if not find_spec("torch"):
        detail = "Converting for Core ML needs PyTorch, and running it needs a Mac."
        return Availability(can_compile=False, can_run=on_a_mac, detail=detail, fix=fix)
    if not on_a_mac:
        fix = "Copy the bundle to a Mac, and run `convert verify` there."
        return Availability(can_run=False, detail="Core ML runs only on a Mac.", fix=fix)
    return Availability(detail=f"coremltools {metadata.version('coremltools')}.")
