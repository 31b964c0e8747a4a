"""Importing OpenVINO without its telemetry, and reading its errors."""

from __future__ import annotations

import re
import sys
import threading
from functools import cache
from typing import Any

from graphport.plugin import UnavailableError, brief, install_line

_TELEMETRY = "openvino_telemetry"
_importing = threading.Lock()
#: Where in OpenVINO's own sources an error passed through.
_TRACE = re.compile(r"(Exception from |Check '.*?' failed at )?\S+\.[ch]pp:\d+:", re.DOTALL)


def import_openvino() -> Any:
    """A plain import writes a client id to the home folder, and reports to Google Analytics.

    Where its telemetry package cannot be imported, OpenVINO takes a stub that does nothing. So the
    package is hidden meanwhile, which leaves the user's settings and environment alone.
    """
    with _importing:
        modules: dict[str, Any] = sys.modules
        before = {name: modules[name] for name in [_TELEMETRY] if name in modules}
        modules[_TELEMETRY] = None
        try:
            import openvino
        except (ImportError, OSError) as error:
            raise UnavailableError(
                f"OpenVINO cannot be imported. {brief(error)}", install_line("openvino")
            ) from error
        finally:
            del modules[_TELEMETRY]
            modules.update(before)
    return openvino


@cache
def core_of(openvino: Any) -> Any:
    core = openvino.Core()
    core.set_property({"ENABLE_MMAP": False})  # or a file that is replaced ends the process
    return core


def reason(error: BaseException) -> str:
    return brief(RuntimeError(_TRACE.sub("", str(error)))).removeprefix("RuntimeError: ")
