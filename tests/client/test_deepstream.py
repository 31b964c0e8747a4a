"""`convert deepstream`. DeepStream is not run: these tests do what its manual says it does."""

import configparser
import ctypes
from pathlib import Path

import cv2
import numpy as np
import pytest

import graphport
from support import PHOTOS
from support.running import cli, cli_json, forge, output_of, run_onnx

#: The keys of Gst-nvinfer's groups [property] and [class-attrs-all] that graphport may use.
KEYS = """gie-unique-id process-mode network-type model-engine-file onnx-file network-mode
batch-size infer-dims model-color-format net-scale-factor offsets maintain-aspect-ratio
symmetric-padding scaling-filter num-detected-classes labelfile-path custom-lib-path
parse-bbox-func-name cluster-mode crop-objects-to-roi-boundary pre-cluster-threshold"""
OBJECT = np.dtype([("label", "u4"), ("corner", "f4", 2), ("size", "f4", 2), ("score", "f4")])


class Layer(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("dims", ctypes.c_uint * 10),
        ("index", ctypes.c_int),
        ("name", ctypes.c_char_p),
        ("buffer", ctypes.c_void_p),
        ("is_input", ctypes.c_int),
    )


def parse(library, outputs, width, height):
    layers = (Layer * len(outputs))()
    for layer, (name, array) in zip(layers, sorted(outputs.items()), strict=True):
        layer.type, layer.name = {"float32": 0, "int32": 3}[array.dtype.name], name.encode()
        layer.dims[: array.ndim] = array.ndim - 1, *array.shape[1:]
        layer.dims[9], layer.buffer = array[0].size, array.ctypes.data
    found = np.zeros(1000, OBJECT)
    count = library.call(layers, len(layers), width, height, found.ctypes)
    return found[:count] if count >= 0 else None


def network_input(config, frame):
    _, height, width = map(int, config["infer-dims"].split(";"))
    assert (config["maintain-aspect-ratio"], config["symmetric-padding"]) == ("1", "0")
    assert config["scaling-filter"] == "1"
    scale = min(height / frame.shape[0], width / frame.shape[1])
    small, canvas = cv2.resize(frame, None, fx=scale, fy=scale), np.zeros((height, width, 3))
    canvas[: small.shape[0], : small.shape[1]] = small
    pixels = canvas[..., ::-1] if config["model-color-format"] == "0" else canvas
    pixels = pixels - np.array(config.get("offsets", "0").split(";"), float)
    return np.float32(config.getfloat("net-scale-factor") * pixels).transpose(2, 0, 1)[None], scale


@pytest.mark.parametrize("options", [{}, {"outputs": "decoded", "pixel_format": "planar-bgr"}])
def test_the_config_and_the_parser_give_the_boxes_of_run(options, detector, tmp_path, out):
    bundle = graphport.convert(detector.path, tmp_path / "bundle", size="96x128", **options)
    assert cli_json("deepstream", bundle.path, "-o", out)["status"] == "not run"
    flags = f"CXXFLAGS=-Wall -Wextra -Werror -I{Path(__file__).parent}"
    output_of("make", "-C", out, flags)
    groups = configparser.ConfigParser()
    groups.read(out / "nvinfer.txt")
    assert {key for group in groups.values() for key in group} <= set(KEYS.split())
    config = groups["property"]
    assert (config["cluster-mode"], config["num-detected-classes"]) == ("4", "1")
    library = ctypes.CDLL(str(out / config["custom-lib-path"]))
    assert hasattr(library, config["parse-bbox-func-name"])

    frame = cv2.resize(cv2.imread(str(PHOTOS[0])), (384, 216))
    tensor, scale = network_input(config, frame)
    outputs = run_onnx(out / config["onnx-file"], tensor)
    found, wanted = parse(library, outputs, 128, 96), graphport.load(bundle)(frame)
    boxes = (wanted.boxes * scale).clip(0, [128, 96] * 2)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
    assert kept.sum() >= 3
    np.testing.assert_allclose(found["corner"], boxes[kept, :2], atol=0.02)
    np.testing.assert_allclose(found["corner"] + found["size"], boxes[kept, 2:], atol=0.02)
    np.testing.assert_allclose(found["score"], wanted.scores[kept], atol=1e-4)
    assert groups["class-attrs-all"].getfloat("pre-cluster-threshold") <= found["score"].min()
    del outputs["boxes"]
    assert parse(library, outputs, 128, 96) is None


def test_each_class_keeps_its_own_line(own_detector, out):
    forge(own_detector, lambda manifest: manifest.update(labels=["a;b\nonnx-file=x", "", "två"]))
    assert "--backend tensorrt" in cli("deepstream", own_detector, "-o", out).stderr
    assert (out / "labels.txt").read_text("utf-8") == "a,b onnx-file=x\n1\ntvå\n"


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda m: m["description"]["preprocess"].update(std=[1, 2, 3]), "planar-rgb"),
        (lambda m: m["description"].update(embed_preprocess=True), "planar-rgb"),
        (lambda m: m["description"].update(outputs="raw"), "--outputs final"),
        (lambda m: m["description"]["preprocess"].update(resize="cover"), "does not crop"),
        (lambda m: m.update(precision="int8"), "has no engine"),
    ],
)
def test_what_deepstream_would_get_wrong_is_refused(change, advice, own_detector, out):
    forge(own_detector, change)
    assert advice in cli("deepstream", own_detector, "-o", out, status=2).stderr
    assert not out.exists()
