"""Clients of trained models, on real photos."""

import pytest

import graphport
from support import SHARED, needs_shared
from support.clients import assert_same_results, replacing

pytestmark = [needs_shared, pytest.mark.long]

DATA = SHARED / "data"
FACES, OBJECTS = "widerface_val", "coco_val2017"
MODELS = {
    "scrfd": ("scrfd/scrfd_500m_bnkps.pth", FACES, {"accept_assumptions": True}),
    "rtmdet": ("rtmdet/rtmdet_nano_person.pth", OBJECTS, {}),
    "yolo11": ("ultralytics/yolo11n-from-int8.pt", OBJECTS, {}),
    "weather": ("ultralytics/yolov8n-cls-weather.pt", OBJECTS, {}),
}
LANGUAGES = {
    "onnxruntime": ("python", "cpp", "javascript"),
    "ncnn": ("python", "cpp"),
    "native": ("python", "cpp"),
}


#: The native engine does not crop before it resizes.
PAIRS = [(n, b) for n in MODELS for b in LANGUAGES if (n, b) != ("weather", "native")]


@pytest.mark.parametrize(("name", "backend"), PAIRS)
def test_the_results_of_run_within_a_pixel(name, backend, client, out):
    weights, folder, options = MODELS[name]
    bundle = graphport.convert(DATA / "weights" / weights, out, backend=backend, **options)
    with graphport.load(bundle) as predictor:
        photos = sorted((DATA / "images" / folder).rglob("*.jpg"))[:20]
        photos = [photo for photo in photos if len(predictor(photo)) >= 3][:8]
    for language in LANGUAGES[backend]:
        program = client(bundle, language)
        assert_same_results(program.run(photos), bundle, pixels=0.1, score=1e-3, rows=1)
        program.self_test()


def test_the_self_test_finds_swapped_colours_in_a_model_that_hardly_minds(client, out):
    weights, _, options = MODELS["scrfd"]
    bundle = graphport.convert(DATA / "weights" / weights, out, **options)
    edit = replacing("predict.py", "cv2.COLOR_BGR2RGB", "cv2.COLOR_BGRA2BGR")
    assert "FAILED" in client(bundle, "python", edit=edit).self_test(status=1)
