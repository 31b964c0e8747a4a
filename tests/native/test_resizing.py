"""The library's own resizing against OpenCV's and Pillow's, pixel for pixel."""

import ctypes

import numpy as np
import pytest

import graphport
from support import reduced

SIDE = 24
#: Each class is one value of the input, so the scores show what the network was given.
PROBE = f"""g (float[1, 3, {SIDE}, {SIDE}] x) => (float[1, {3 * SIDE**2}] y) {{
    spread = Conv (x, w)
    y = Flatten (spread)
}}"""
RULES = [
    "resize=stretch",
    "resize=fit placement=center",
    "resize=fit-half-up shrinking_interpolation=area",
    "resize=fit-scaled shrinking_interpolation=area placement=center-up",
    "resize=fit-truncated",
    "resize=fit-down enlarges=false",
    "resize=stretch library=pillow",
    "resize=cover library=pillow interpolation=bicubic placement=center crop_fraction=0.875",
    "resize=cover placement=center-down",
]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule(rule, tmp_path, out):
    weights = np.eye(3 * SIDE**2, dtype=np.float32).reshape(-1, 3, SIDE, SIDE)
    source = reduced.write(tmp_path / "net.onnx", PROBE, w=weights)
    options = {"task": "classification", "preprocess": ["mean=0", "std=255", *rule.split()]}
    predict = graphport.load(graphport.convert(source, out, backend="native", **options))
    library, handle = ctypes.CDLL(str(out / "native/libmodel.so")), ctypes.c_void_p()
    assert library.model_open(ctypes.byref(handle), 3) == 0
    random, scores = np.random.default_rng(0), np.zeros(len(weights), np.float32)
    whole = [(SIDE * factor, SIDE * factor // part) for factor in (1, 2, 3, 4) for part in (1, 2)]
    for size in [(1, 1), (1, 900), (700, 2), *whole, *random.integers(1, 130, (80, 2)).tolist()]:
        if "pillow" in rule and (size[0] > 1.9 * size[1] or "stretch" in rule):
            size = min(size), max(size)  # for tall ones, later releases swap their two passes
        image = random.integers(0, 256, (*size, 3), np.uint8)
        pixels = image.ctypes, *size[::-1], ctypes.c_size_t(image.strides[0])
        assert library.model_classify(handle, *pixels, scores.ctypes) == 0
        wanted = predict(image)
        np.testing.assert_allclose(scores[wanted.labels], wanted.scores, 1e-4, err_msg=str(size))
        assert len(wanted) == len(scores)
    library.model_close(handle)
