"""``convert deepstream``: what Gst-nvinfer can take, and the files that it needs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from graphport import Bundle
from graphport.plugin import Registry, RequestError, Shell, note, open_bundle, stage
from graphport_client._folder import choose_folder, require_usable, write
from graphport_client._templates import render
from graphport_vision import Detector

_ENGINES = (".engine", ".plan", ".trt")
_AGAIN = "Convert the bundle itself with"


def main(
    shell: Shell, registry: Registry, /, bundle: str, output: str | None = None, **options: Any
) -> None:
    with stage("deepstream"):
        opened = open_bundle(registry, bundle, "deepstream", options)
        source = opened.bundle
        require_usable(source)
        folder = choose_folder(source, output, "deepstream")
        _require_fit(source)
        files = _model_files(source)
        texts = render(opened, "deepstream", engine="model.engine" in files)
        write(folder, texts | files, registry.request("deepstream", options))
    if shell.as_json:
        shell.json({"folder": str(folder), "files": [*texts, *files], "status": "not run"})
    else:
        shell.print(f"Wrote {folder}. It was not run in DeepStream. Its README.md has the steps.")


def _require_fit(bundle: Bundle) -> None:
    manifest = bundle.manifest
    if manifest.task != "detection":
        cause = f"The files for DeepStream are for detectors, and this is for {manifest.task}."
        raise RequestError(cause, "Use `convert client`, or `convert triton`.")
    model = Detector.model_validate(manifest.description)
    rule = model.preprocess
    if (
        len(manifest.inputs) > 1
        or rule.resize in ("cover", "crop-first")
        or rule.crop_fraction != 1
    ):
        what = "gives a model one input" if len(manifest.inputs) > 1 else "does not crop a frame"
        raise RequestError(f"Gst-nvinfer {what}.", "Use `convert client`, or `convert triton`.")
    takes_bytes = model.embed_preprocess and model.pixel_format == "bytes"
    if takes_bytes or (not model.embed_preprocess and len({*rule.std[: rule.channels]}) > 1):
        cause = "Gst-nvinfer gives planes of floats, with one scale for all colours."
        raise RequestError(cause, f"{_AGAIN} --pixel-format planar-rgb.")
    if model.outputs != "final" and (
        model.outputs == "raw" or model.selection.soft or model.selection.voting
    ):
        raise RequestError("The parser cannot finish these outputs.", f"{_AGAIN} --outputs final.")
    if any(rule.pad_value) and rule.resize != "stretch":
        note("DeepStream pads a frame with black, and this model was trained on another colour.")
    if all(info.name != "tensorrt" for info in manifest.backends):
        note(f"TensorRT may not take this graph. {_AGAIN} --backend tensorrt, to adapt it.")


def _model_files(bundle: Bundle) -> dict[str, Path | bytes]:
    manifest = bundle.manifest
    # Gst-nvinfer cuts a name at ";", and skips an empty line.
    names = (" ".join(name.replace(";", ",").replace("\0", "").split()) for name in manifest.labels)
    text = "".join(f"{name or label}\n" for label, name in enumerate(names))
    files: dict[str, Path | bytes] = {"labels.txt": text.encode(errors="replace")}
    for name in manifest.files:
        if name.startswith("tensorrt/") and name.endswith(_ENGINES):
            files["model.engine"] = bundle.file(name)
    if manifest.precision == "fp32":
        own = (name for name in manifest.files if name.startswith(manifest.model))
        return files | {name: bundle.file(name) for name in own}
    if "model.engine" not in files:
        raise RequestError(
            f"This bundle is {manifest.precision} and has no engine. DeepStream would build one "
            "with precisions that were never measured.",
            f"{_AGAIN} --backend tensorrt --precision {manifest.precision}, on that GPU.",
        )
    return files
