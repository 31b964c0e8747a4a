"""ONNX Runtime, with Qualcomm's execution provider and nothing to fall back on."""

from __future__ import annotations

import os
import platform
from functools import cache
from pathlib import Path
from typing import Any

from graphport.plugin import Availability, Request, brief, install_line
from graphport_qnn._options import QnnOptions

_FATAL_ONLY = 4


@cache
def _libraries() -> tuple[Any, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library starts
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return onnxruntime, qnn


def availability(request: Request) -> Availability:
    try:
        _, qnn = _libraries()
    except ImportError as error:
        detail, fix = f"onnxruntime-qnn cannot be imported. {brief(error)}", install_line("qnn")
        return Availability(can_compile=False, can_run=False, detail=detail, fix=fix)
    named = f"onnxruntime-qnn {qnn.__version__}"
    if platform.machine().lower() in ("aarch64", "arm64"):
        return Availability(detail=f"{named}.")
    if platform.system() == "Linux":
        return Availability(detail=f"{named}, which emulates the NPU here.", emulated=True)
    fix = "Run `convert verify` on the device, or on Linux."
    return Availability(can_run=False, detail="Only on Linux can QNN emulate the NPU.", fix=fix)


def open_session(model: Path, request: Request, settings: dict[str, str]) -> Any:
    runtime, qnn = _libraries()
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    provider = {
        "backend_path": qnn.get_qnn_htp_path(),
        "soc_model": str(request.read(QnnOptions).qnn_soc),
        "enable_htp_fp16_precision": "1",
        "offload_graph_io_quantization": "0",  # or the CPU would do that
    }
    devices = [each for each in runtime.get_ep_devices() if each.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices, provider)
    return runtime.InferenceSession(str(model), options, enable_fallback=False)
