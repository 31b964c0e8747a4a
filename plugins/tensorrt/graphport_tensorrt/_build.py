"""From the graph to an engine file."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import onnx

from graphport.plugin import (
    Artifact,
    GraphportError,
    Request,
    RequestError,
    UnavailableError,
    note,
    scratch_folder,
    track,
)
from graphport_tensorrt._backend import engine_file, find_gpu
from graphport_tensorrt._cuda import Gpu
from graphport_tensorrt._engine import trust
from graphport_tensorrt._graph import Graph
from graphport_tensorrt._library import Library, find_library
from graphport_tensorrt._options import BuildOptions, EngineOptions, MachineOptions, explicit
from graphport_tensorrt._profiles import Profile, make_profile, profile_json
from graphport_tensorrt._target import Target


def compile_engine(artifact: Artifact, request: Request) -> dict[str, Any]:
    earlier = artifact.built.get("tensorrt")  # the probe of a bundle is built as the bundle was
    library = find_library(request, Target.parse(earlier).module if earlier else None)
    options = request.read(EngineOptions)
    graph = Graph(onnx.load(artifact.model, load_external_data=False))
    profile = make_profile(graph.inputs, artifact.axes, options)
    gpu = _gpu(library, request)
    library.start(request)
    graph.check_plugins(library.target, library.has_plugin)

    try:
        builder = library.trt.Builder(library.logger)
    except TypeError as error:  # how the bindings report a builder that did not start
        raise UnavailableError(
            f"{library.target} cannot start. {library.first_error}",
            "Check that the driver is recent enough for the CUDA that it was made for.",
        ) from error
    network = builder.create_network(library.network_flags(graph.reduced))
    parser = library.trt.OnnxParser(network, library.logger)
    graph.check(library.target, lambda operator: not parser.supports_operator(operator))
    if options.version_compatible or options.hardware_compatibility != "none":
        # 8.6 would take a plugin for it, which such an engine cannot hold.
        parser.set_flag(library.trt.OnnxParserFlag.NATIVE_INSTANCENORM)
    _parse(library, parser, network, artifact.model)
    config = builder.create_builder_config()
    if options.version_compatible and (needed := parser.get_used_vc_plugin_libraries()):
        config.plugins_to_serialize = needed
    library.allow_precisions(graph.reduced, network, config)
    _configure(library, config, options)
    _add_profile(library, builder, config, profile)
    save_timings = _use_timings(library, config, explicit(request).read(BuildOptions).timing_cache)

    def build() -> Any:
        if gpu:
            gpu.select()
        return builder.build_serialized_network(network, config)

    library.forget_errors()
    built = _build_with_progress(library.trt, config, build)
    if built is None:
        raise GraphportError(
            f"{library.target} cannot build the engine. {library.first_error}",
            f"{'Raise --workspace, or leave it out. ' * bool(options.workspace)}"
            "--tensorrt-log info shows more of its log "
            "(in onnx2tensorrt, --log-level INFO).",
        )
    engine = bytes(built)
    (file := engine_file(artifact, request)).write_bytes(engine)
    trust(engine)
    save_timings()
    return {
        "tensorrt": library.target.text,
        "engine": file.name,
        "gpu": gpu.describe() if gpu else None,
        "profile": profile_json(profile),
        "version_compatible": bool(options.version_compatible),
        "plugins": [path.name for path in explicit(request).read(MachineOptions).tensorrt_plugin],
        "wide_outputs": graph.wide_outputs,
    }


def _gpu(library: Library, request: Request) -> Gpu | None:
    try:
        gpu = find_gpu(request)
    except UnavailableError as error:
        targets = [name.lower() for name in request.read(EngineOptions).target_gpu]
        if library.needs_gpu_to_build or "current" in targets:
            raise UnavailableError(
                f"This build needs a GPU, and {error.cause}.", error.fix
            ) from error
        if request.given.get("device_id"):
            note("--device-id changes nothing: the engine is built with no GPU.")
        return None
    gpu.select()
    return gpu


def _parse(library: Library, parser: Any, network: Any, model: Path) -> None:
    if not parser.parse_from_file(str(model)):
        cause = library.first_error
        if parser.num_errors:
            error = parser.get_error(0)
            name = getattr(error, "node_name", str)()
            place = f"Node {name!r} ({error.node_operator()}): " if name else ""
            cause = place + " ".join(error.desc().split())
            if not name and error.node() >= 0:
                node = onnx.load(model, load_external_data=False).graph.node[error.node()]
                cause = f"Node {node.name or node.output[0]!r} ({node.op_type}): {cause}"
        raise GraphportError(
            f"{library.target} cannot read the graph. {cause}",
            "Try another --opset, or a fixed size. --tensorrt-log info shows more of its log "
            "(in onnx2tensorrt, --log-level INFO).",
        )
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise RequestError(
                f"The values of the input {tensor.name} decide a shape inside the graph, "
                "and a profile for those is not supported.",
                "Export the model with that value fixed.",
            )


def _configure(library: Library, config: Any, options: EngineOptions) -> None:
    trt = library.trt
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.workspace:  # TensorRT would take 0 literally
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if options.hardware_compatibility != "none":
        config.hardware_compatibility_level = library.member(
            "HardwareCompatibilityLevel", options.hardware_compatibility, "--hardware-compatibility"
        )
    if names := list(dict.fromkeys(name.lower() for name in options.target_gpu)):
        targets = [library.member("ComputeCapability", name, "--target-gpu") for name in names]
        config.num_compute_capabilities = len(targets)
        if not all(config.set_compute_capability(each, at) for at, each in enumerate(targets)):
            raise RequestError(
                f"{library.target} refuses --target-gpu {', '.join(names)}. {library.first_error}",
                "Name current alone, or the GPUs one by one.",
            )


def _add_profile(library: Library, builder: Any, config: Any, profile: Profile) -> None:
    if not profile:
        return
    made = builder.create_optimization_profile()
    for name, shapes in profile.items():
        made.set_shape(name, *shapes)
    if config.add_optimization_profile(made) < 0:
        raise RequestError(
            f"{library.target} refuses the profile. {library.first_error}",
            "Check --size, --batch and --profile.",
        )


def _use_timings(library: Library, config: Any, path: Path | None) -> Callable[[], None]:
    """Returns the step that saves the cache after the build. It keeps the cache alive till then."""
    if path and library.target.rtx:
        note("--timing-cache changes nothing: TensorRT-RTX times no kernels while it builds.")
    if path is None or library.target.rtx:
        return lambda: None
    if path.is_dir():
        raise RequestError(f"The timing cache {path} is a folder.", "Give a file's name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, False):
        raise RequestError(
            f"{path} is not a timing cache of this GPU and {library.target}. {library.first_error}",
            "Name another file, or remove that one.",
        )

    def save() -> None:
        with scratch_folder(path) as folder:  # other builds may read it
            (folder / path.name).write_bytes(bytes(cache.serialize()))
            (folder / path.name).replace(path)

    return save


_POLL_SECONDS = 0.1


def _monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.cancelled = False
            #: Steps done and steps in all, of the open phases from the outermost in.
            self.phases: dict[str, tuple[int, int]] = {}

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.phases[name] = (0, max(steps, 1))

        def step_complete(self, name: str, step: int) -> bool:
            if name in self.phases:
                self.phases[name] = (step + 1, self.phases[name][1])
            return not self.cancelled

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

        def percent(self) -> float:
            share = 0.0
            for done, steps in reversed(list(self.phases.values())):
                share = min((done + share) / steps, 1)
            return 100 * share

    return Monitor()


def _build_with_progress(trt: Any, config: Any, build: Callable[[], Any]) -> Any:
    """Call ``build`` and show its progress. Ctrl-C cancels it, where the release has a way to.

    Python handles a signal only between its own instructions, and TensorRT swallows what its
    callbacks raise. So the build gets a thread, and the caller's thread waits for it.
    """
    monitor = _monitor(trt) if hasattr(trt, "IProgressMonitor") else None
    if monitor:
        config.progress_monitor = monitor
    result: Future[Any] = Future()

    def work() -> None:
        try:
            result.set_result(build())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=work, name="tensorrt-build", daemon=True)
    try:
        thread.start()
        for reached in track(range(100), "percent") if monitor else [100]:
            while not (result.done() or (monitor and monitor.percent() > reached + 1)):
                wait([result], _POLL_SECONDS)
    except BaseException:
        if monitor and thread.is_alive():
            monitor.cancelled = True
            thread.join()
        raise
    return result.result()
