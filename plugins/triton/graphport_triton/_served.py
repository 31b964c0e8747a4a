"""Which of a bundle's files Triton gets, and which of its backends reads them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphport import Bundle
from graphport.plugin import RequestError, note

#: For each of our backends: Triton's name for each of its files, by their endings.
_FILES = {
    "onnxruntime": {".onnx": "model.onnx"},
    "openvino": {".xml": "model.xml", ".bin": "model.bin"},
    "tensorrt": {".engine": "model.plan"},
}
_WITHOUT_BF16 = "ONEDNN_MAX_CPU_ISA=AVX512_CORE_VNNI"


@dataclass(frozen=True)
class Served:
    #: Triton's backends have the same names as ours.
    backend: str
    files: Mapping[str, Path]
    #: What an engine was built for: by input, its min, opt and max shape.
    profile: Mapping[str, Any] = field(default_factory=dict)
    #: The tensors that are int64 in the graph and int32 in the engine.
    narrowed: frozenset[str] = frozenset()
    parameters: Mapping[str, str] = field(default_factory=dict)


def choose(bundle: Bundle, asked: str | None) -> Served:
    infos = {info.name: info for info in bundle.manifest.backends}
    usable = sorted((each for each in infos if each in _FILES), key="openvino".__eq__)
    name = asked or next(iter(usable or infos))
    again = "Convert the bundle itself with --backend onnxruntime, openvino or tensorrt."
    if name not in _FILES:
        raise RequestError(f"Triton has no backend for {name}.", again)
    if name not in infos:
        raise RequestError(f"{bundle.path} was made for {', '.join(infos)}, not {name}.", again)
    info = infos[name]
    if info.prepared_only:
        raise RequestError(
            f"{bundle.path} is prepared for {name}, and not compiled.",
            f"Convert the bundle itself with --backend {name}, on the server's kind of machine.",
        )
    own = [
        file for file in bundle.manifest.files if bundle.single_file or file.startswith(f"{name}/")
    ]
    paths = [bundle.model] if name == "onnxruntime" else list(map(bundle.file, own))
    files = {_FILES[name][path.suffix]: path for path in paths if path.suffix in _FILES[name]}
    if len(files) < len(_FILES[name]):
        raise RequestError(f"{bundle.path} lacks the files of {name}.", again)
    if name == "onnxruntime" and (data := bundle.external_data(bundle.manifest.model)):
        files[data.name] = data
    if name == "openvino":
        return _openvino(files, asked=bool(asked))
    return _engine(bundle, files, info.built) if name == "tensorrt" else Served(name, files)


def _openvino(files: Mapping[str, Path], *, asked: bool) -> Served:
    """An IR cannot hold its inference precision, and most servers ignore the parameter for it."""
    risk = "On a CPU with BF16, Triton's OpenVINO may run the whole model in BF16"
    if not asked:
        raise RequestError(
            f"{risk}, which was not verified.",
            "Convert the bundle itself with --backend onnxruntime, and serve that. Or add "
            f"--backend openvino here, and start the server with {_WITHOUT_BF16}.",
        )
    note(f"{risk}. Start the server with {_WITHOUT_BF16}.")
    return Served("openvino", files, parameters={"INFERENCE_PRECISION_HINT": "FP32"})


def _engine(bundle: Bundle, files: Mapping[str, Path], built: Mapping[str, Any]) -> Served:
    release = str(built["tensorrt"])
    if release.startswith("rtx"):
        raise RequestError(
            "This engine is TensorRT-RTX's, which Triton's TensorRT does not load.",
            "Convert the bundle itself with the --tensorrt-version that the server has.",
        )
    portable = built.get("version_compatible")
    later = " or a later one of its major release" if portable else ""
    note(f"The server needs TensorRT {release}{later}, and the kind of GPU that built the engine.")
    if portable:
        note("Start the server with --backend-config=tensorrt,version-compatible=true.")
    if plugins := built["plugins"]:
        note(f"The server must load these TensorRT plugins: {', '.join(plugins)}.")
    specs = (*bundle.manifest.inputs, *bundle.manifest.outputs)
    lacks_int64 = int(release.split(".")[0]) < 10
    narrowed = frozenset(spec.name for spec in specs if lacks_int64 and spec.dtype == "int64")
    return Served("tensorrt", files, built["profile"], narrowed)
