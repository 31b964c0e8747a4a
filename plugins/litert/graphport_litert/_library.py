"""What LiteRT can do on this machine."""

from __future__ import annotations

from importlib import import_module, metadata

from graphport.plugin import Availability, Request, brief, install_line


def availability(request: Request) -> Availability:
    try:
        import_module("ai_edge_litert.interpreter")
    except ImportError as error:
        detail, fix = f"LiteRT cannot be imported. {brief(error)}", install_line("litert")
        return Availability(can_compile=False, can_run=False, detail=detail, fix=fix)
    return Availability(detail=f"LiteRT {metadata.version('ai-edge-litert')}.")
