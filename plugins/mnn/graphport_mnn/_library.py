"""What MNN can do on this machine."""

from __future__ import annotations

from graphport.plugin import Availability, Request, brief, install_line


def availability(request: Request) -> Availability:
    try:
        import MNN
    except ImportError as error:
        detail = f"MNN cannot be imported. {brief(error)}"
        return Availability(
            can_compile=False, can_run=False, detail=detail, fix=install_line("mnn")
        )
    return Availability(detail=f"MNN {MNN.version()}.")
