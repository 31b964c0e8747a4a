"""The files that the manual's commands speak of, each made where a page names it."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from torchvision.models import resnet18

import graphport
from graphport_torch import read_checkpoint
from manual.pages import blocks
from openmmlab import tiny
from support import PHOTOS, SHARED, graphs, scrfd, videos, yolo_world, yolos
from support.deploy import INPUT_AXES, deploy_config, write_config
from support.samples import write_images


def reference(name):
    if not (path := SHARED / "data" / name).exists():
        pytest.skip(f"an accuracy budget needs trained weights, and there is no {path}")
    return path


def trained(name):
    return lambda path: shutil.copy(reference(f"weights/scrfd/{name}"), path)


def thin(name):
    def write(path):
        tiny.ALL_MODELS[name].save(path.parent).rename(path)

    return write


def with_config(write):
    def both(path):
        write(path.with_suffix(".pth"))
        text = read_checkpoint(path.with_suffix(".pth")).config_text
        path.with_suffix(".py").write_text(text, encoding="utf-8")

    return both


def photo(path):
    cv2.imwrite(str(path), cv2.resize(cv2.imread(str(PHOTOS[0])), (160, 120)))


def photos(path):
    write_images(path, 2)


def faces(path):
    path.mkdir()
    for image in sorted(reference("images/widerface_val/images").rglob("*.jpg"))[:48]:
        shutil.copy(image, path)


def one_label_image(path, scale=1, channels=()):
    path.mkdir(parents=True)
    cv2.imwrite(str(path / "000.png"), np.ones((120 * scale, 160 * scale, *channels), np.uint8))


def coco(path, category, **annotation):
    data = {
        "images": [{"id": 1, "file_name": "000.png"}],
        "annotations": [{"image_id": 1, "category_id": 1, **annotation}],
        "categories": [{"id": 1, "name": category}],
    }
    path.write_text(json.dumps(data))


def panoptic(path):
    one_label_image(path.with_suffix(""), channels=(3,))
    segments = [{"id": 0x010101, "category_id": 1}]
    name = graphport.Bundle(path.with_name("scene")).manifest.labels[0]
    coco(path, name, file_name="000.png", segments_info=segments)


def texts(path):
    instance = {"polygon": [0, 0, 50, 0, 50, 20, 0, 20]}
    path.write_text(json.dumps({"data_list": [{"img_path": "000.png", "instances": [instance]}]}))


def face_bundle(path):
    checkpoint = scrfd.save(path.with_suffix(".pth"))
    graphport.convert(checkpoint, path, size=96, max_detections=3, score_threshold=0.3)


def trained_bundle(path):
    graphport.convert(reference("weights/scrfd/det_500m.onnx"), path)


def tensorrt_config(path):
    shapes = {"min_shape": [1, 3, 64, 64], "opt_shape": [1, 3, 64, 64], "max_shape": [2, 3, 96, 96]}
    backend = {"type": "tensorrt", "model_inputs": [{"input_shapes": {"input": shapes}}]}
    write_config(
        path, deploy_config(dynamic_axes={"input": INPUT_AXES}) | {"backend_config": backend}
    )


def end_to_end(path):
    graphs.write(path, "g (float[n, 3, h, w] input) => (float[n, 3, h, w] y) { y = Relu (input) }")


def ultralytics(config):
    def write(path):
        with yolos.library():
            yolos.save(yolos.seeded(config), path)

    return write


def face_file(path):
    shutil.copy(reference(f"weights/onnx/{path.name}"), path)


def recipe(path):
    path.write_text(blocks("many-jobs", "toml")[0])
    trained("scrfd_500m_bnkps.pth")(path.with_name("scrfd_500m.pth"))
    faces(path.with_name("photos"))


_DETECTOR = dict.fromkeys(("model.pth", "model.py"), with_config(thin("rtmdet")))
_FACES = {"photos": faces}
FILES = {
    **dict.fromkeys(("photo.jpg", "page.jpg", "word.png"), photo),
    **dict.fromkeys(("photos", "val2017", "icdar2015", "Set5/LRbicx2"), photos),
    **dict.fromkeys(("model.onnx", "any.onnx"), graphs.write_plain),
    **dict.fromkeys(("scrfd_500m_bnkps.pth", "scrfd_500m_bnkps.py"), with_config(scrfd.save)),
    **dict.fromkeys(("yolo_world_v2_s.pth", "yolo_world_v2_s.py"), with_config(yolo_world.save)),
    **dict.fromkeys(("faces", "people"), face_bundle),
    **{f"{name}.pth": thin(name) for name in tiny.ALL_MODELS},
    "clip.mp4": videos.write,
    "epoch_300.pth": thin("rtmdet"),
    "scrfd_500m.pth": trained("scrfd_500m_bnkps.pth"),
    "det_500m.onnx": trained("det_500m.onnx"),
    "coco.json": lambda path: shutil.copy(reference("images/widerface_val/annotations.json"), path),
    "best.pt": ultralytics("yolo11n"),
    "yolov8s-worldv2.pt": ultralytics("yolov8n-worldv2"),
    "version-RFB-320.onnx": face_file,
    "finetuned.pth": lambda path: torch.save(resnet18(num_classes=3).state_dict(), path),
    "jobs.toml": recipe,
    "names.txt": lambda path: path.write_text("visage"),
    "texts.json": lambda path: path.write_text('[["cat"], ["dog"]]'),
    "deploy.py": lambda path: write_config(path, deploy_config(input_shape=[96, 96])),
    "tensorrt.py": tensorrt_config,
    "end2end.onnx": end_to_end,
    "labels": one_label_image,
    "Set5/GTmod12": lambda path: one_label_image(path, 2, (3,)),
    "panoptic_val2017.json": panoptic,
    "textdet_test.json": texts,
    "person_keypoints_val2017.json": lambda path: coco(
        path, "person", bbox=[10, 10, 80, 90], keypoints=[50, 50, 2] * 17
    ),
}
#: Where a page means another file by the same name.
OF_PAGES = {
    **dict.fromkeys(
        ("README", "native", "phones", "quantize", "runtimes", "tensorrt", "vacc"), _FACES
    ),
    **dict.fromkeys(("inputs", "mmdeploy", "openmmlab"), _DETECTOR),
    "compare": _FACES | dict.fromkeys(("production", "candidate"), trained_bundle),
    "faster": _FACES | {"out": face_bundle},
    "tasks": {"Set5/LRbicx2": lambda path: write_images(path, 1)},
}


def provide(page, words, folder):
    """Make what the command reads, unless an earlier command has."""
    files = FILES | OF_PAGES.get(page, {})
    for before, word in zip(["", *words], words, strict=False):
        name = word.rstrip("/")
        if name in files and before != "-o" and not (folder / name).exists():
            files[name](folder / name)
