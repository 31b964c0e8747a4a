"""The installed TensorRT. All that differs between its releases' modules is asked here."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from graphport.plugin import Request, RequestError, UnavailableError, brief, install_line
from graphport_tensorrt._options import BuildOptions, MachineOptions, explicit
from graphport_tensorrt._target import Target

_LEVELS = {"error": "ERROR", "warning": "WARNING", "info": "INFO", "verbose": "VERBOSE"}
#: Layers that set or pass on a type, or that take no precision.
_UNCONSTRAINED_LAYERS = """
    ASSERTION CAST CONDITION CONDITIONAL_INPUT CONDITIONAL_OUTPUT CONSTANT DEQUANTIZE IDENTITY
    ITERATOR LOOP_OUTPUT QUANTIZE RECURRENCE SHAPE TRIP_LIMIT
"""


def _import(name: str) -> Any:
    module = import_module(name)
    if not hasattr(module, "__version__"):  # a mere folder of that name, as each bundle has one
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return module


def find_library(request: Request, module: str | None = None) -> Library:
    """The one that --tensorrt-version names, else ``module``, else TensorRT before RTX."""
    version = explicit(request).read(BuildOptions).tensorrt_version
    wanted = Target.parse(version) if version else None
    named = wanted.module if wanted else module
    problems = []
    for name in [named] if named else ["tensorrt", "tensorrt_rtx"]:
        try:
            library = _library(_import(name))
        except (ImportError, OSError) as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == name
            problems.append(
                f"{name} is not installed." if absent else f"{name} is broken. {brief(error)}"
            )
            continue
        if wanted and not wanted.covers(library.target):
            raise UnavailableError(
                f"{wanted} was asked for, and {library.target} is installed.",
                "Install that release, or add --prepare-only to build on the machine that has it.",
            )
        return library
    extra = "tensorrt-rtx" if named == "tensorrt_rtx" else "tensorrt-cu13"
    raise UnavailableError(
        " ".join(problems),
        f"{install_line(extra)}\nThe extras tensorrt-cu12, tensorrt-cu13 and tensorrt-rtx bring "
        "a TensorRT. A Jetson's own needs a virtual environment with `--system-site-packages`. "
        "--prepare-only needs none.",
    )


class Library:
    """An imported TensorRT module, with its logger and its plugins."""

    def __init__(self, module: Any) -> None:
        self.trt = module
        rtx = module.__name__ == "tensorrt_rtx"
        try:
            self.target = Target.parse("rtx-" * rtx + module.__version__)
        except RequestError as error:
            raise UnavailableError(error.cause, error.fix) from error
        self._errors: list[str] = []
        self._shown = -1
        self._plugins: dict[Path, object] = {}
        on_log = self._on_log

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                on_log(severity, message)

        self.logger = Logger()

    def start(self, request: Request) -> None:
        """Begin a piece of work: a fresh log, and the plugins loaded."""
        options = explicit(request).read(MachineOptions)
        level = options.tensorrt_log
        self._shown = int(getattr(self.trt.ILogger.Severity, _LEVELS[level])) if level else -1
        self.trt.init_libnvinfer_plugins(self.logger, "")
        for path in options.tensorrt_plugin:
            self._load_plugins(path.resolve())
        self.forget_errors()

    def forget_errors(self) -> None:
        self._errors.clear()

    @property
    def first_error(self) -> str:
        """The cause. What follows it in the log is mostly its echo."""
        return " ".join(self._errors[0].split()) if self._errors else "It gave no reason."

    @property
    def needs_gpu_to_build(self) -> bool:
        return not hasattr(self.trt, "ComputeCapability")

    def has_plugin(self, name: str) -> bool:
        registry = self.trt.get_plugin_registry()
        listing = "all_creators" if hasattr(registry, "all_creators") else "plugin_creator_list"
        return any(getattr(each, "name", None) == name for each in getattr(registry, listing))

    def member(self, enum: str, name: str, flag: str) -> Any:
        """A value that only some releases have, for the option ``flag``."""
        members = getattr(getattr(self.trt, enum, None), "__members__", {})
        if (key := name.upper().replace("-", "_")) not in members:
            offered = [each.lower().replace("_", "-") for each in members if each != "NONE"]
            raise RequestError(
                f"{self.target} has no {flag} {name}.",
                f"It has: {', '.join(offered)}." if offered else "Leave it out.",
            )
        return members[key]

    def network_flags(self, reduced: Sequence[str]) -> int:
        """A graph with ``reduced`` precisions is built with the types that it states."""
        flags = self.trt.NetworkDefinitionCreationFlag
        if not hasattr(flags, "STRONGLY_TYPED"):
            return 1 << int(flags.EXPLICIT_BATCH)
        return 1 << int(flags.STRONGLY_TYPED) if reduced else 0

    def allow_precisions(self, reduced: Sequence[str], network: Any, config: Any) -> None:
        """Without strong types, a precision is a permission that holds for every layer."""
        trt = self.trt
        if hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
            return
        for name in reduced:
            config.set_flag(getattr(trt.BuilderFlag, name.upper()))
        if "fp16" not in reduced:
            return
        # So what the graph left in FP32, such as box arithmetic, has to be held there.
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
        for layer in map(network.get_layer, range(network.num_layers)):
            outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
            floats = [index for index, each in enumerate(outputs) if each.dtype == trt.float32]
            if floats and layer.type.name not in _UNCONSTRAINED_LAYERS.split():
                layer.precision = trt.float32
                for index in floats:
                    layer.set_output_type(index, trt.float32)

    def _on_log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(self.trt.ILogger.Severity.ERROR) and not self._errors:
            self._errors.append(message)
        if int(severity) <= self._shown:
            print(f"[TensorRT {severity.name.lower()}] {message}", file=sys.stderr)

    def _load_plugins(self, path: Path) -> None:
        if path in self._plugins:
            return
        try:
            loaded = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise UnavailableError(
                f"The plugin library {path} cannot be loaded. {brief(error)}",
                f"Check the path, and that it was compiled for {self.target}.",
            ) from error
        # Older libraries register their plugins as they load. Newer ones list them when asked.
        lists = hasattr(loaded, "getCreators") or hasattr(loaded, "getPluginCreators")
        if lists and not self.trt.get_plugin_registry().load_library(str(path)):
            raise UnavailableError(
                f"{self.target} refuses the plugin library {path}. {self.first_error}",
                "Check that it was compiled for this release.",
            )
        self._plugins[path] = loaded


# One for each module, since TensorRT keeps the first logger that a process gives it.
_library = cache(Library)
