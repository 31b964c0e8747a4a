"""What ExecuTorch can do on this machine."""

from __future__ import annotations

from importlib import import_module, metadata

from graphport.plugin import Availability, Request, brief, install_line


def availability(request: Request) -> Availability:
    try:
        import_module("executorch.runtime")
    except ImportError as error:
        return Availability(
            can_compile=False,
            can_run=False,
            detail=f"ExecuTorch cannot be imported. {brief(error)}",
            fix=f"It needs the PyTorch that it was built for. {install_line('executorch')}",
        )
    return Availability(detail=f"ExecuTorch {metadata.version('executorch')}.")
