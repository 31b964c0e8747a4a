"""Files with mmdeploy's TensorRT operators, against what torch and torchvision compute."""

import numpy as np
import onnx
import pytest
import torch
import torchvision

import graphport
from graphport_onnx._mmdeploy import rewrite
from support.mmdeploy_files import NMS, detector, write
from support.running import cli, declared, operators

RANDOM = np.random.default_rng


def converted(path, out, feeds, **options):
    """Verification holds it to graphport's own reference, on these feeds too."""
    np.savez(path.with_suffix(".npz"), **feeds)
    bundle = graphport.convert(path, out, images=path.with_suffix(".npz"), **options)
    assert bundle.verified
    assert not {node.domain for node in onnx.load(bundle.model).graph.node} - {""}
    return bundle


def boxes_of(random, *shape, side=60):
    low = random.uniform(-5, side, (*shape, 2))
    return np.concatenate([low, low + random.uniform(0, side, (*shape, 2))], -1).astype(np.float32)


def expected_nms(boxes, scores, topk, keep):
    found = []
    for label, own in enumerate(torch.from_numpy(scores).T):
        column = label % boxes.shape[1]
        rows = own.argsort(descending=True)[:topk]
        rows = rows[own[rows] > 0.3]
        for row in rows[torchvision.ops.nms(torch.from_numpy(boxes[rows, column]), own[rows], 0.4)]:
            found.append([*boxes[row, column], own[row], label, column * len(boxes) + row])
    found.sort(key=lambda each: -each[4])
    return np.array([*found, *[[0] * 5 + [-1, -1]] * keep][:keep], np.float32)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "plain"])
@pytest.mark.parametrize(("columns", "topk", "keep"), [(1, 5000, 20), (3, 7, 30), (1, -1, 200)])
def test_nms(backend, columns, topk, keep, tmp_path, out, monkeypatch):
    if backend == "plain":  # as for a backend with no NMS operator, and a short TopK
        limits = graphport.plugin.Capabilities(
            avoided_operators=frozenset({"NonMaxSuppression"}), max_top_k=3 if topk == 7 else 3840
        )
        whole = rewrite.batched_nms
        monkeypatch.setattr(rewrite, "batched_nms", lambda *given: whole(*given[:3], limits))
    path = write(
        tmp_path / "nms.onnx",
        f"""g (float[n, 50, {columns}, 4] boxes, float[n, 50, 3] scores)
            => (float[n, k, 5] dets, int64[n, k] labels, int64[n, k] index) {{
            dets, labels, index = {NMS.format(topk=topk, keep=keep, threshold=0.3)} (boxes, scores)
        }}""",
    )
    feeds = {"boxes": boxes_of(RANDOM(0), 3, 50, columns)}
    feeds["scores"] = RANDOM(1).random((3, 50, 3), np.float32) * np.float32([[[1]], [[0]], [[0.4]]])
    bundle = converted(path, out, feeds, backend=backend.replace("plain", "onnxruntime"))
    assert ("NonMaxSuppression" in operators(bundle.model)) == (backend != "plain")
    given = graphport.load(bundle)(feeds)
    assert given["labels"].dtype == np.int32
    rows = np.dstack([given["dets"], given["labels"], given["index"]])
    for image, each in enumerate(rows):
        expected = expected_nms(feeds["boxes"][image], feeds["scores"][image], topk % 9999, keep)
        np.testing.assert_allclose(each, expected, atol=1e-6)


def rois_of(random, count):
    boxes = boxes_of(random, count) * random.choice(np.float32([0.02, 0.5, 1]), (count, 1))
    boxes[0] = 0  # as NMS's spare rows are
    return np.column_stack([np.arange(count, dtype=np.float32) % 2, boxes])


#: Verification makes up rois of its own, whose images must exist.
ROIS = """images = Constant <value = float[2, 1] {0, 1}> ()
    times = Constant <value = int64[2] {20, 1}> ()
    column = Tile (images, times)
    rois = Concat <axis = 1> (column, boxes)"""


@pytest.mark.parametrize(("aligned", "samples"), [(1, 0), (0, 0), (1, 2)])
def test_roi_align(aligned, samples, tmp_path, out):
    path = write(
        tmp_path / "pool.onnx",
        f"""g (float[2, 5, 20, 24] x, float[40, 4] boxes) => (float[40, 5, 3, 4] y) {{ {ROIS}
            y = mmcv.MMCVRoiAlign <aligned = {aligned}, sampling_ratio = {samples}, mode = "avg",
                output_height = 3, output_width = 4, spatial_scale = 0.25> (x, rois)
        }}""",
    )
    x, rois = RANDOM(0).standard_normal((2, 5, 20, 24), np.float32), rois_of(RANDOM(1), 40)
    feeds = {"x": x, "boxes": rois[:, 1:]}
    expected = torchvision.ops.roi_align(
        torch.from_numpy(x), torch.from_numpy(rois), (3, 4), 0.25, samples, bool(aligned)
    )
    given = graphport.load(converted(path, out, feeds))(feeds)["y"]
    np.testing.assert_allclose(given, expected, atol=1e-4)


@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_multi_level_roi_align(factor, tmp_path, out):
    path = write(
        tmp_path / "levels.onnx",
        f"""g (float[2, 5, 20, 24] a, float[2, 5, 10, 12] b, float[2, 5, 5, 6] c,
            float[40, 4] boxes) => (float[40, 5, 3, 3] y) {{ {ROIS}
            y = mmdeploy.MMCVMultiLevelRoiAlign <aligned = 1, sampling_ratio = 0, pool_mode = 1,
                output_height = 3, output_width = 3, finest_scale = 8, roi_scale_factor = {factor},
                featmap_strides = [4.0, 8.0, 16.0]> (rois, a, b, c)
        }}""",
    )
    shapes = {"a": (20, 24), "b": (10, 12), "c": (5, 6)}
    maps = {k: RANDOM(0).standard_normal((2, 5, *each), np.float32) for k, each in shapes.items()}
    rois = rois_of(RANDOM(1), 40)
    feeds = {**maps, "boxes": rois[:, 1:].copy()}
    sides = rois[:, 3:] - rois[:, 1:3]
    levels = np.digitize(np.sqrt(sides.prod(1)), [16, 32])
    assert set(levels) == {0, 1, 2}
    rois[:, 1:] += np.hstack([-sides - 1, sides + 1]) * (factor - 1) / 2
    pooled = [
        torchvision.ops.roi_align(torch.from_numpy(each), torch.from_numpy(rois), 3, scale, 0, True)
        for each, scale in zip(maps.values(), (1 / 4, 1 / 8, 1 / 16), strict=True)
    ]
    given = graphport.load(converted(path, out, feeds))(feeds)["y"]
    np.testing.assert_allclose(given, np.array(pooled)[levels, np.arange(40)], atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "padding", "corners"), [(0, 0, 0), (0, 1, 1), (0, 2, 0), (1, 0, 1)]
)
def test_grid_sampler(mode, padding, corners, tmp_path, out):
    path = write(
        tmp_path / "grid.onnx",
        f"""g (float[2, 5, 7, 9] x, float[2, 6, 5, 2] grid) => (float[2, 5, 6, 5] y) {{
            y = mmdeploy.grid_sampler <interpolation_mode = {mode}, padding_mode = {padding},
                align_corners = {corners}> (x, grid)
        }}""",
    )
    feeds = {"x": RANDOM(0).standard_normal((2, 5, 7, 9), np.float32)}
    feeds["grid"] = RANDOM(1).standard_normal((2, 6, 5, 2), np.float32)
    expected = torch.grid_sampler(
        *map(torch.from_numpy, feeds.values()), mode, padding, bool(corners)
    )
    given = graphport.load(converted(path, out, feeds))(feeds)["y"]
    np.testing.assert_allclose(given, expected, atol=1e-5)
    with pytest.raises(graphport.RequestError, match="--opset 16 or higher"):
        graphport.convert(path, out, opset=13)


def test_a_whole_detector_keeps_its_names_and_free_axes(tmp_path, out):
    bundle = graphport.convert(detector(tmp_path / "end2end.onnx"), out, size="32..96")
    assert bundle.verified
    assert list(declared(bundle.model)) == ["input", "dets", "labels"]
    cli("verify", bundle.path)
    assert graphport.convert(bundle.path, tmp_path / "again", backend="openvino").verified


@pytest.mark.parametrize(
    ("step", "change"),
    [
        ("batched_nms", lambda given: given | {"iou_threshold": 0.45}),
        ("batched_nms", lambda given: given | {"topk": 3}),
        ("batched_nms", lambda given: given | {"score_threshold": 0.7}),
        ("GridPriorsTRT", lambda given: given | {"stride_h": 8.1}),
    ],
)
def test_a_wrong_rewriting_is_caught(step, change, tmp_path, out, monkeypatch):
    table = vars(rewrite) if step == "batched_nms" else rewrite._FORMS
    right = table[step]
    monkeypatch.setitem(table, step, lambda e, i, given, *rest: right(e, i, change(given), *rest))
    with pytest.raises(graphport.VerificationError, match="results check failed"):
        graphport.convert(detector(tmp_path / "end2end.onnx"), out, size=64)


def test_detections_are_not_verified_without_the_vision_plugin(tmp_path, out, monkeypatch):
    monkeypatch.setenv("GRAPHPORT_DISABLE_PLUGINS", "vision")
    with pytest.raises(graphport.UnavailableError, match="needs the vision plugin"):
        graphport.convert(detector(tmp_path / "end2end.onnx"), out)


def test_reduced_precision_is_judged_by_the_detections(tmp_path, out):
    bundle = graphport.convert(detector(tmp_path / "end2end.onnx"), out, size=64, precision="fp16")
    assert bundle.verified
    assert {each.metric for each in bundle.manifest.budget.measurements} == {"AP"}


@pytest.mark.parametrize("verify", [True, False])
def test_an_operator_with_no_standard_form_cannot_be_reduced(verify, tmp_path, out):
    text = "g (float[1, 4] x) => (float[1, 4] y) { y = mmdeploy.MMCVDeformConv2d (x) }"
    with pytest.raises(graphport.RequestError, match=r"cannot be run here.*MMCVDeformConv2d"):
        graphport.convert(write(tmp_path / "m.onnx", text), out, precision="fp16", verify=verify)
