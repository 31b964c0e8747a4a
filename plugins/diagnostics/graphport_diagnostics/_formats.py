"""Naming a source that no installed loader knows, with the way to convert it."""

from __future__ import annotations

import re
from pathlib import Path

from graphport.plugin import Loader, Registry, RequestError, Source, install_line

_TO_ONNX = "Export it to ONNX with {}, and convert that file."
_ORIGINAL = "It cannot be a source. Convert the checkpoint or the ONNX file that it came from."
_EXPORTED = (
    "Load it in Python with torch.export.load(path).module(), and give that to "
    "graphport.convert(module, example_inputs=...)."
)
_PYTORCH = (
    "If it is one of torchvision's, give torchvision/NAME with this file as --weights. "
    "Otherwise build its network in Python, load the weights, and give the module to "
    "graphport.convert(module, example_inputs=...)."
)
#: By suffixes: what it is, and the way to convert it.
_FILES = {
    ".pb .h5 .keras": ("a TensorFlow or Keras model", _TO_ONNX.format("tf2onnx")),
    ".tflite": ("a LiteRT (TensorFlow Lite) model", _TO_ONNX.format("tf2onnx")),
    ".pdmodel .pdparams .pdiparams": ("a PaddlePaddle model", _TO_ONNX.format("paddle2onnx")),
    ".caffemodel .prototxt": ("a Caffe model", _TO_ONNX.format("a converter for Caffe")),
    ".weights": ("a Darknet model", _TO_ONNX.format("a converter for Darknet")),
    ".engine .plan .trt": ("a TensorRT engine", _ORIGINAL),
    ".xml": ("an OpenVINO model, or another XML file", _ORIGINAL),
    ".mlmodel .mlpackage": ("a Core ML model", _ORIGINAL),
    ".param .mnn .rknn .dlc .hef .pte .ort": ("a model that is compiled for a runtime", _ORIGINAL),
    ".pt2": ("a program of torch.export", _EXPORTED),
    ".jpg .jpeg .png .bmp .webp .tif .tiff": (
        "an image",
        "Give a model as the source. The `run` command takes a bundle and then images.",
    ),
    ".py .yaml .yml .json .cfg": (
        "a config, and holds no weights",
        "Give the checkpoint as the source. An OpenMMLab config goes to --config.",
    ),
    ".zip .tar .gz .tgz .7z": ("an archive", "Unpack it, and give the model that is inside."),
}
_NAME = re.compile(r"[\w-]+/[\w.-]+")
_CHECKPOINTS = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")
_EXTRAS = ("ultralytics", "openmmlab", "scrfd", "yolo-world", "timm", "torchvision")


def identify(registry: Registry, source: Source) -> RequestError | None:
    path, owner = source.path, source.text.partition("/")[0]
    extra = owner if owner in ("timm", "torchvision") else "transformers"
    if not path and _NAME.fullmatch(source.text) and extra in registry.missing_extras():
        return RequestError(
            f"There is no file or folder {source.text}, and no installed loader knows that name.",
            f"Check the path.{_missing(registry, extra)}",
        )
    found = path and (_folder(registry, path) if path.is_dir() else _file(registry, path))
    if not found:
        return None
    return RequestError(f"No installed loader knows {source.text}. It is {found[0]}.", found[1])


def _folder(registry: Registry, path: Path) -> tuple[str, str] | None:
    if (path / "saved_model.pb").exists():
        return "a TensorFlow SavedModel", _TO_ONNX.format("tf2onnx")
    if (path / "config.json").exists():
        way = _TO_ONNX.format("`optimum-cli export onnx`")
        way += _missing(registry, "transformers", "timm")
        return "a model in the layout of the Hugging Face Hub", way
    models = [each for each in sorted(path.iterdir()) if each.suffix in (*_CHECKPOINTS, ".onnx")]
    if models:
        return "a folder with models in it", f"Name one of them, such as {models[0]}."
    return _by_suffix(path)


def _file(registry: Registry, path: Path) -> tuple[str, str] | None:
    if path.suffix.lower() == ".onnx" and "onnx" in registry.missing_extras():
        return "an ONNX file", f"Install its loader: {install_line('onnx')}"
    if path.suffix.lower() not in _CHECKPOINTS:
        return _by_suffix(path)
    loaders = "".join(f"\n  {each.name}: {each.summary}" for each in registry.all(Loader))
    way = f"{_PYTORCH}{_missing(registry, *_EXTRAS)}\nThese loaders are installed:{loaders}"
    return "a PyTorch checkpoint of an unknown architecture", way


def _by_suffix(path: Path) -> tuple[str, str] | None:
    kinds = (found for suffixes, found in _FILES.items() if path.suffix.lower() in suffixes.split())
    return next(kinds, None)


def _missing(registry: Registry, *extras: str) -> str:
    absent = (extra for extra in extras if extra in registry.missing_extras())
    return "".join(f"\nIf it is a model of {extra}: {install_line(extra)}" for extra in absent)
