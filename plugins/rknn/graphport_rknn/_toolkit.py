"""Rockchip's toolkit. Its pins clash with ours, so it runs in an environment of its own."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

from graphport.plugin import (
    Availability,
    GraphportError,
    Request,
    UnavailableError,
    scratch_folder,
    serve_in_python,
)
from graphport_onnx.fixed import unsupported
from graphport_rknn._adapt import adapted
from graphport_rknn._options import ToolkitOptions

_SET_UP = (
    "Make an environment for it, and name its Python with --rknn-python or GRAPHPORT_RKNN_PYTHON:\n"
    '  python -m venv rknn-env && rknn-env/bin/pip install rknn-toolkit2 "setuptools<80"'
)


def on_a_board() -> bool:
    return find_spec("rknnlite") is not None


def _python(request: Request) -> str | None:
    given = request.read(ToolkitOptions).rknn_python or os.environ.get("GRAPHPORT_RKNN_PYTHON")
    return str(given) if given else None


def availability(request: Request) -> Availability:
    python = _python(request)
    found = bool(python and shutil.which(python))
    lack = f"There is no Python at {python}." if python else "Rockchip's toolkit was not named."
    if on_a_board():
        return Availability(can_compile=found, detail="" if found else lack, fix=_SET_UP)
    if not found:
        return Availability(can_compile=False, can_run=False, detail=lack, fix=_SET_UP)
    return Availability(
        detail="Rockchip's toolkit, with its simulator.",
        emulated=True,
        file_not_run="Rockchip's simulator cannot load a saved file. The other checks are of the "
        "same graph, built again in it; `convert verify` on the board runs the file",
    )


@contextmanager
def built(
    model: Path, settings: Mapping[str, Any], request: Request, output: Path | None = None
) -> Iterator[Callable[..., Any]]:
    """The toolkit's process, once it has built the model."""
    python = _python(request)
    assert python  # or it would not be available
    worker = Path(__file__).with_name("_worker.py")
    with scratch_folder() as scratch, serve_in_python(python, worker) as call:
        onnx.save(adapted(model), scratch / "net.onnx")
        fault = call("build", model=scratch / "net.onnx", settings=settings, output=output)
        if fault and fault.startswith(("ModuleNotFoundError", "ImportError")):
            raise UnavailableError(f"{python} cannot import Rockchip's toolkit. {fault}", _SET_UP)
        if fault or (output and not output.exists()):
            raise GraphportError(
                f"Rockchip's toolkit cannot build the model. {fault or 'It wrote no file.'}",
                "Choose another precision or backend, or change that part of the network.",
            )
        if lacking := call("lacking"):
            raise unsupported("RKNN", f"these operators: {', '.join(lacking)}")
        yield call
