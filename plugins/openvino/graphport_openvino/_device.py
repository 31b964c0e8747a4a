"""Importing OpenVINO without its telemetry, and the device that was asked for."""

from __future__ import annotations

import re
import sys
import threading
from functools import cache
from typing import Any

from graphport.plugin import (
    Availability,
    GraphportError,
    Request,
    RequestError,
    UnavailableError,
    brief,
    install_line,
    note,
)
from graphport_openvino._options import DeviceOptions

_TELEMETRY = "openvino_telemetry"
_importing = threading.Lock()
#: Where in OpenVINO's own sources an error passed through.
_TRACE = re.compile(r"(Exception from |Check '.*?' failed at )?\S+\.[ch]pp:\d+:", re.DOTALL)


def import_openvino() -> Any:
    """Import OpenVINO without its telemetry, which reports to Google Analytics.

    Where that package cannot be imported, OpenVINO takes a stub that does nothing. So the package
    is hidden meanwhile, which leaves the user's settings and environment alone.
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


_ON_THE_CPU = "give --openvino-device CPU"


def availability(request: Request) -> Availability:
    try:
        device = Device(request)
    except UnavailableError as error:
        return Availability(can_compile=False, can_run=False, detail=error.cause, fix=error.fix)
    precision = {**request.inherited, **request.given}.get("precision", "fp32")
    if lack := device.lack_of(precision):
        return Availability(can_run=False, detail=lack.cause, fix=lack.fix)
    return Availability(detail=f"{device} computes in {', '.join(device.native)}.")


class Device:
    """What a device can do, and the settings that keep a precision on it."""

    def __init__(self, request: Request) -> None:
        options = request.read(DeviceOptions)
        self.name = options.openvino_device or "CPU"
        if self.name != (Request(request.inherited).read(DeviceOptions).openvino_device or "CPU"):
            options = Request(request.given).read(DeviceOptions)  # stored ones were for another
        self._threads = request.threads
        self._given = dict(setting.partition("=")[::2] for setting in options.openvino_option)
        if "openvino_option" not in request.given and (
            places := [key for key in self._given if re.search("DIR|PATH|FILE", key)]
        ):
            note(f"{', '.join(places)} is never taken from a bundle. Give it again if needed.")
            self._given = {key: value for key, value in self._given.items() if key not in places}
        self.core = core_of(import_openvino())
        self._require_present()
        able = self.core.get_property(self.name, "OPTIMIZATION_CAPABILITIES")
        #: The precisions that the hardware itself computes in.
        self.native = [name for name in ("fp32", "fp16", "bf16", "int8") if name.upper() in able]
        if "fp32" not in self.native:
            raise UnavailableError(
                f"{self} cannot compute in FP32, which decoding needs at every precision.",
                f"Choose another device, or {_ON_THE_CPU}.",
            )
        self._properties = self.core.get_property(self.name, "SUPPORTED_PROPERTIES")
        settable = sorted(key for key, access in self._properties.items() if "W" in access)
        if unknown := [key for key in self._given if key not in settable]:
            raise RequestError(
                f"OpenVINO's {self.name} has no property {', '.join(unknown)} to set.",
                f"It has: {', '.join(settable)}.",
            )

    def __str__(self) -> str:
        return f"{self.name} ({self.core.get_property(self.name, 'FULL_DEVICE_NAME').strip()})"

    def lack_of(self, precision: str) -> UnavailableError | None:
        """Asked for BF16 that the hardware lacks, OpenVINO runs FP32 and does not say so."""
        if precision != "bf16" or precision in self.native:
            return None
        return UnavailableError(
            f"{self} has no native BF16.",
            "Use a CPU with AVX512-BF16 or AMX, or another --precision.",
        )

    def settings(self, precision: str) -> dict[str, Any]:
        # Left to itself, OpenVINO takes a whole model to BF16 or FP16 where the device has them.
        as_the_ir_says = precision in ("fp16", "bf16") and precision in self.native
        usual: dict[str, Any] = {
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": "NO",  # or every process takes the same cores
        }
        if self._threads:
            usual["INFERENCE_NUM_THREADS"] = str(self._threads)
            usual["ENABLE_HYPER_THREADING"] = "YES"  # or it stops at the number of cores
            if "INFERENCE_NUM_THREADS" not in self._properties:
                note(f"--threads changes nothing on OpenVINO's {self.name}.")
        known = {key: value for key, value in usual.items() if key in self._properties}
        hint = "dynamic" if as_the_ir_says else "f32"
        return known | self._given | {"INFERENCE_PRECISION_HINT": hint}

    def compile(self, model: Any, settings: dict[str, Any]) -> Any:
        try:
            return self.core.compile_model(model, self.name, settings)
        except RuntimeError as error:
            cause = f"OpenVINO cannot compile the model for {self.name}. {reason(error)}"
            if any(key in str(error) for key in self._given):
                raise RequestError(cause, "Correct that --openvino-option.") from error
            raise GraphportError(
                cause, "Try fixed shapes, another backend, or a newer OpenVINO."
            ) from error

    def _require_present(self) -> None:
        if self.name == "CPU":  # listing the others would start their drivers
            return
        present = self.core.available_devices
        # One GPU is listed as GPU, and the first of two as GPU.0. Both names serve either way.
        if self.name.removesuffix(".0") not in (name.removesuffix(".0") for name in present):
            raise UnavailableError(
                f"OpenVINO finds no device {self.name}, only: {', '.join(present)}.",
                f"Check the device's driver, or {_ON_THE_CPU}.",
            )
