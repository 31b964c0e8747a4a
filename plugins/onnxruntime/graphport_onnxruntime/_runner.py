"""Sessions that run on the provider that was asked for, or not at all."""

from __future__ import annotations

import os
import re
from typing import Any

from graphport.plugin import (
    Artifact,
    Availability,
    GraphportError,
    Request,
    RequestError,
    Tensors,
    UnavailableError,
    brief,
    install_line,
    note,
)
from graphport_onnxruntime._options import ProviderOptions

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"


def import_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library starts
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _provider(runtime: Any, request: Request) -> str:
    wanted = request.read(ProviderOptions).provider or _CPU
    known = {_short(name): name for name in runtime.get_all_providers()}
    if _short(wanted) not in known:
        raise RequestError(
            f"ONNX Runtime has no execution provider {wanted!r}.",
            f"This build has: {_available(runtime)}.",
        )
    return str(known[_short(wanted)])


def _settings(provider: str, request: Request) -> dict[str, str]:
    if "provider" in request.given:  # stored settings were for the stored provider
        request = Request(request.given)
    given = dict(
        setting.partition("=")[::2] for setting in request.read(ProviderOptions).provider_option
    )
    if provider == _CPU and given:
        raise RequestError("The cpu provider takes no --provider-option.", "Leave it out.")
    return ({"use_tf32": "0"} if provider == _CUDA else {}) | given  # TF32 rounds to ten bits


def _available(runtime: Any) -> str:
    return ", ".join(map(_short, runtime.get_available_providers()))


def availability(request: Request) -> Availability:
    try:
        runtime = import_runtime()
    except ImportError as error:
        detail = f"ONNX Runtime cannot be imported. {brief(error)}"
        return Availability(
            can_compile=False, can_run=False, detail=detail, fix=install_line("onnxruntime")
        )
    provider = _provider(runtime, request)
    _settings(provider, request)  # wrong ones are refused before any work
    if provider in runtime.get_available_providers():
        return Availability(detail=f"Providers: {_available(runtime)}.")
    build = "onnxruntime-gpu" if _short(provider) in ("cuda", "tensorrt") else "a build that has it"
    return Availability(
        can_compile=False,
        can_run=False,
        detail=f"This ONNX Runtime has no {provider}, only: {_available(runtime)}.",
        fix=f"Replace it with {build}, or give --provider cpu.",
    )


class SessionRunner:
    def __init__(self, artifact: Artifact, request: Request) -> None:
        self._runtime = import_runtime()
        self._model = str(artifact.model)
        self._threads = request.threads
        self._provider = _provider(self._runtime, request)
        self.thread_safe = self._provider in (_CPU, _CUDA)  # DirectML, for one, is not
        self._settings = _settings(self._provider, request)
        self._session = self._open({}) if self._provider == _CPU else self._open_off_the_cpu()
        self._names = [output.name for output in self._session.get_outputs()]
        self._run_options = self._runtime.RunOptions()

    def run(self, feeds: Tensors) -> Tensors:
        outputs = self._session.run(self._names, dict(feeds), self._run_options)
        return dict(zip(self._names, outputs, strict=True))

    def spare_memory(self) -> None:
        if self._provider == _CPU:
            self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def close(self) -> None:
        self._session = None

    def _open_off_the_cpu(self) -> Any:
        """ONNX Runtime moves to the CPU, unasked, whatever a provider cannot start or take."""
        can_tell = hasattr(self._runtime.InferenceSession, "get_provider_graph_assignment_info")
        session = self._open({"session.record_ep_graph_assignment_info": "1"} if can_tell else {})
        if self._provider not in session.get_providers():
            raise self._unusable("could not be started; its log above gives the reason")
        if not can_tell:
            try:
                return self._open({"session.disable_cpu_ep_fallback": "1"})
            except GraphportError:
                note(f"{self._provider} leaves some or all of the model's nodes to the CPU.")
                return session
        parts = session.get_provider_graph_assignment_info()
        if all(part.ep_name == _CPU for part in parts):
            raise self._unusable("takes none of the model's nodes, so all would run on the CPU")
        left = {node.op_type for part in parts if part.ep_name == _CPU for node in part.get_nodes()}
        if left:
            note(f"{self._provider} leaves these operators to the CPU: {', '.join(sorted(left))}.")
        return session

    def _open(self, entries: dict[str, str]) -> Any:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = self._threads or 0
        # Without VNNI, x86 sums uint8 x int8 products in 16 bits, which saturate. This avoids it.
        options.add_session_config_entry("session.x64quantprecision", "1")
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        try:
            session = self._runtime.InferenceSession(
                self._model,
                options,
                providers=[(self._provider, self._settings)],
                enable_fallback=0,
            )
        except Exception as error:
            if limit := re.search(r"till opset (\d+)", str(error)):
                raise RequestError(
                    f"ONNX Runtime {self._runtime.__version__} runs opsets up to {limit[1]}.",
                    f"Convert with --opset {limit[1]} or lower, or upgrade it.",
                ) from error
            if self._provider != _CPU:
                raise self._unusable(f"cannot load the model. {brief(error)}") from error
            raise GraphportError(
                f"ONNX Runtime cannot load the model. {brief(error)}",
                "Try another --opset, or a newer ONNX Runtime.",
            ) from error
        session.disable_fallback()  # older releases ignore the keyword
        return session

    def _unusable(self, problem: str) -> UnavailableError:
        return UnavailableError(
            f"{self._provider} {problem.rstrip('.')}.",
            "Check its driver and libraries, or give --provider cpu.",
        )
