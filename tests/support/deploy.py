"""Deploy configs in mmdeploy's 1.x form, and the command in this process."""

from types import SimpleNamespace

from graphport_openmmlab._deploy.command import run
from graphport_torch import read_checkpoint
from support import PHOTOS
from support.openmmlab import seeded_checkpoint

INPUT_AXES = {0: "batch", 2: "height", 3: "width"}
LOAD = {"type": "LoadImageFromFile"}
_TASKS = {"mmdet": "ObjectDetection", "mmpretrain": "Classification", "mmseg": "Segmentation"}


def deploy_config(codebase="mmdet", *, backend="onnxruntime", settings=None, **onnx):
    return {
        "onnx_config": {"type": "onnx", "opset_version": 11, **onnx},
        "codebase_config": {"type": codebase, "task": _TASKS[codebase], **(settings or {})},
        "backend_config": {"type": backend},
    }


def vacc_config(codebase, side, common=None, **qconfig):
    inputs = [{"shape": {"input": [1, 3, side, side]}, "qconfig": qconfig}]
    backend = {"type": "vacc", "common_config": common or {}, "model_inputs": inputs}
    return deploy_config(codebase, input_shape=[side, side]) | {"backend_config": backend}


def partition(task, **changes):
    """The cuts of the stock VACC configs."""
    start, end, names = {
        "detection": ("detector_forward:input", "yolo_head", [f"pred_maps.{n}" for n in range(3)]),
        "segmentation": ("segmentor_forward:output", "decode_head", ["feat"]),
    }[task]
    cut = {"save_file": "model.onnx", "start": [start], "end": [f"{end}:input"]}
    cuts = [cut | {"output_names": names} | changes]
    return {"partition_config": {"type": "any", "apply_marks": True, "partition_cfg": cuts}}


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


def seeded(folder, codebase, config, steps, overrides):
    overrides |= {"test_pipeline": steps, "test_dataloader.dataset.pipeline": steps}
    weights = seeded_checkpoint(folder / "model.pth", codebase, config, overrides)
    (folder / "model.py").write_text(read_checkpoint(weights).config_text, encoding="utf-8")
    return folder / "model.py", weights
