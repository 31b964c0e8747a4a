"""Deploy configs in mmdeploy's 1.x form, and the command in this process."""

from types import SimpleNamespace

from graphport_openmmlab._deploy.command import run
from support import PHOTOS

INPUT_AXES = {0: "batch", 2: "height", 3: "width"}
_TASKS = {"mmdet": "ObjectDetection", "mmpretrain": "Classification", "mmseg": "Segmentation"}


def deploy_config(codebase="mmdet", *, backend="onnxruntime", settings=None, **onnx):
    return {
        "onnx_config": {"type": "onnx", "opset_version": 11, **onnx},
        "codebase_config": {"type": codebase, "task": _TASKS[codebase], **(settings or {})},
        "backend_config": {"type": backend},
    }


def write_config(path, values):
    path.write_text("".join(f"{key} = {value!r}\n" for key, value in values.items()))
    return path


def deploy(values, model, folder, *flags, image=PHOTOS[0]):
    """Convert ``model``, a config and a checkpoint, into ``folder``/work."""
    bundles = []
    shell = SimpleNamespace(program="convert", report=bundles.append)
    config = write_config(folder / "deploy.py", values)
    run([*map(str, (config, *model, image, "--work-dir", folder / "work", *flags))], shell)
    return bundles[0]
