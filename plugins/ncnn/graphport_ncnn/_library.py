"""What ncnn and its converter, pnnx, can do on this machine."""

from __future__ import annotations

import shutil
from importlib.util import find_spec

from graphport.plugin import Availability, Request, brief, install_line


def find_pnnx() -> str | None:
    """The program in pnnx's package. Importing that package would need torch."""
    spec = find_spec("pnnx")
    folders = spec and spec.submodule_search_locations
    return shutil.which("pnnx", path=folders[0]) if folders else None


def availability(request: Request) -> Availability:
    try:
        import ncnn
    except ImportError as error:
        detail = f"ncnn cannot be imported. {brief(error)}"
        return Availability(
            can_compile=False, can_run=False, detail=detail, fix=install_line("ncnn")
        )
    if find_pnnx() is None:
        detail = "ncnn's converter, pnnx, is not installed."
        return Availability(can_compile=False, detail=detail, fix=install_line("ncnn"))
    return Availability(detail=f"ncnn {ncnn.__version__}.")
