"""Decoding and NMS, in the graph and on the host, against references of their own."""

from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from hypothesis import HealthCheck, given, settings, strategies as st

import graphport
from graphport_vision import Admission, Decoding, Detector, Level, Preprocess, Selection
from graphport_vision._detection import nms_graph
from support import DATA, heads
from support.running import operators, run_onnx

PLAIN = Preprocess(
    size=(32, 32), resize="stretch", color_order="BGR", mean=(0, 0, 0), std=(1, 1, 1)
)
ONE_LEVEL = (Level(stride=8, priors=((0, 0, 8, 8),), scores="s", boxes="b"),)


@pytest.fixture
def convert_maps(install, out):
    install("heads", module="support.heads")

    def convert(detector, maps, **options):
        heads.current.update(detector=detector, maps=maps)
        return graphport.convert(
            "maps", out, loader="maps", verify=False, simplify=False, **options
        )

    return convert


def greedy(boxes, scores, iou, offset, labels=None):
    """The rows that torchvision's NMS keeps, with sides lengthened by the offset."""
    boxes = torch.as_tensor(boxes).double() + torch.tensor([0, 0, offset, offset])
    labels = torch.zeros(len(boxes)) if labels is None else labels
    return torchvision.ops.batched_nms(boxes, torch.as_tensor(scores).double(), labels, iou)


@pytest.mark.parametrize("outputs", ["raw", "decoded", "final"])
def test_the_insightface_clients_own_result(outputs, convert_maps, detector, monkeypatch):
    client = np.load(DATA / "scrfd/client_detect.npz")
    maps = {}
    for stride in (8, 16, 32):
        for ours, theirs in (("class", "score"), ("box", "bbox"), ("keypoint", "kps")):
            rows = client[f"{theirs}_{stride}"].astype(np.float64)
            rows = np.log(rows / (1 - rows)) if theirs == "score" else rows
            grid = rows.reshape(1, 96 // stride, 128 // stride, -1)
            maps[f"{ours}_map_{stride}"] = grid.transpose(0, 3, 1, 2)
    description = detector.manifest.description
    preprocess = {**description["preprocess"], "size": (96, 128)}
    scrfd = Detector.model_validate({**description, "preprocess": preprocess, "size": None})

    def predict(**options):
        bundle = convert_maps(scrfd, maps, outputs=outputs, max_detections=500, **options)
        return graphport.load(bundle)(client["image_bgr"])

    every = predict(iou_threshold=1)
    assert len(every) == 263
    kept = greedy(every.boxes, every.scores, 0.4, offset=1)
    np.testing.assert_allclose(every.boxes[kept], client["detections"][:, :4], atol=1e-3)
    np.testing.assert_allclose(every.scores[kept], client["detections"][:, 4], atol=1e-6)
    np.testing.assert_allclose(every.keypoints[kept], client["keypoints"], atol=1e-3)

    # The client adds a pixel of the original image. A graph knows only the input's pixels.
    fed, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *args: fed.append(args[2]) or run(*args)
    )
    kept = greedy(every.boxes, every.scores, 0.4, offset=150 / 96)
    np.testing.assert_allclose(predict().boxes, every.boxes[kept], atol=1e-3)
    np.testing.assert_array_equal(fed[-1]["images"], client["blob"])


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 999),
    batch=st.integers(1, 3),
    classes=st.integers(1, 3),
    threshold=st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    iou=st.sampled_from([0.0, 0.3, 0.6, 1.0]),
    limit=st.sampled_from([1, 5, 200]),
    offset=st.sampled_from([0, 1]),
)
def test_against_torchvision(convert_maps, seed, batch, classes, threshold, iou, limit, offset):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 2, (batch, classes, 4, 4)).astype(np.float32)
    sides = random.uniform(0.1, 2, (batch, 4, 4, 4)).astype(np.float32)
    selection = Selection(
        score_threshold=threshold, iou_threshold=iou, max_detections=limit, extent_offset=offset
    )
    detector = Detector(
        preprocess=PLAIN, decoding=Decoding(levels=ONE_LEVEL, classes=classes), selection=selection
    )
    maps = {"s": logits, "b": sides}
    graph = run_onnx(convert_maps(detector, maps).model, np.zeros((batch, 3, 32, 32), np.float32))
    host = graphport.load(convert_maps(detector, maps, outputs="raw"))(
        [np.zeros((32, 32, 3), np.uint8)] * batch
    )

    assert [graph[name].dtype for name in ("num_dets", "labels")] == [np.int32, np.int32]
    assert graph["boxes"].shape == (batch, limit, 4)
    for image in range(batch):
        cells = [(c, y, x) for c, y, x in np.ndindex(classes, 4, 4)]
        boxes = torch.tensor([[x, y, x, y] for _, y, x in cells]) * 8.0
        boxes += torch.tensor(
            np.array([sides[image, :, y, x] for _, y, x in cells])
        ) * torch.tensor([-8, -8, 8, 8])
        scores, labels = torch.tensor(logits[image]).flatten().sigmoid(), torch.tensor(cells)[:, 0]
        keep = greedy(boxes, scores, iou, offset, labels)
        keep = keep[scores[keep] > threshold][:limit]
        count = graph["num_dets"][image, 0]
        assert count == len(host[image]) == len(keep)
        for name, expected in (("boxes", boxes), ("scores", scores), ("labels", labels)):
            np.testing.assert_allclose(graph[name][image, :count], expected[keep], atol=1e-5)
            np.testing.assert_allclose(getattr(host[image], name), expected[keep], atol=1e-5)
            assert np.all(graph[name][image, count:] == (-1 if name == "labels" else 0))


def test_each_image_has_its_own_count(convert_maps):
    logits = np.full((3, 1, 4, 4), -9.0)
    logits[0].flat[:3], logits[1].flat[:5] = [1, 3, 2], [1, 2, 3, 4, 5]
    selection = Selection(score_threshold=0.5, iou_threshold=0.5, max_detections=100)
    detector = Detector(
        preprocess=PLAIN, decoding=Decoding(levels=ONE_LEVEL, classes=1), selection=selection
    )
    bundle = convert_maps(detector, {"s": logits, "b": np.full((3, 4, 4, 4), 0.4)})
    found = run_onnx(bundle.model, np.zeros((3, 3, 32, 32), np.float32))
    assert found["boxes"].shape == (3, 100, 4)
    assert found["num_dets"].tolist() == [[3], [5], [0]]
    assert np.all(np.diff(found["scores"]) <= 0)


@pytest.mark.parametrize("outputs", ["decoded", "final"])
@pytest.mark.parametrize(("inclusive", "count"), [(True, 16), (False, 0)])
def test_a_score_equal_to_the_threshold(inclusive, count, outputs, convert_maps):
    selection = Selection(
        score_threshold=0.5, score_inclusive=inclusive, iou_threshold=0.5, max_detections=20
    )
    detector = Detector(
        preprocess=PLAIN, decoding=Decoding(levels=ONE_LEVEL, classes=1), selection=selection
    )
    bundle = convert_maps(
        detector, {"s": np.zeros((1, 1, 4, 4)), "b": np.full((1, 4, 4, 4), 0.4)}, outputs=outputs
    )
    assert len(graphport.load(bundle)(np.zeros((32, 32, 3), np.uint8))) == count


def with_maps_as_inputs(bundle):
    """A session of the bundle's graph that is fed its maps, at any batch."""
    model = onnx.load(bundle.model)
    nodes = [node for node in model.graph.node if node.output[0] not in ("s", "b")]
    for field in ("node", "value_info", "input"):
        model.graph.ClearField(field)
    model.graph.node.extend(nodes)
    model.graph.input.extend(onnx.helper.make_tensor_value_info(n, 1, [None] * 4) for n in "sb")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return onnxruntime.InferenceSession(model.SerializeToString())


def by_hand(logits, sides, selection):
    """Greedy NMS as a textbook has it, in exact arithmetic. Equal scores go by their cells."""
    candidates = []
    for y, x, label in np.ndindex(4, 4, len(logits)):
        left, top, right, bottom = (int(8 * side) for side in sides[:, y, x])
        box = [8 * x - left, 8 * y - top, 8 * x + right, 8 * y + bottom]
        if logits[label, y, x] > 0:  # a score above a half
            candidates.append((logits[label, y, x], label, box))

    def area(x1, y1, x2, y2):
        return max(x2 - x1 + selection.extent_offset, 0) * max(y2 - y1 + selection.extent_offset, 0)

    def overlap(a, b):
        shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
        return shared > Fraction(selection.iou_threshold) * (area(*a) + area(*b) - shared)

    kept = []
    for _, label, box in sorted(candidates, key=lambda c: -c[0])[: selection.max_candidates]:
        if not any(label == theirs and overlap(box, other) for theirs, other in kept):
            kept.append((label, box))
    return kept[: selection.max_detections]


@pytest.mark.parametrize(
    ("classes", "candidates", "limit", "iou", "offset"),
    [
        (1, 100, 30, 0.25, 0),
        (3, 100, 5, 0.5, 1),
        (3, 7, 30, 0.25, 0),
        (2, 12, 12, 0.0, 1),
        (2, 40, 60, 1.0, 0),
    ],
)
def test_the_plain_form_equals_greedy_nms(classes, candidates, limit, iou, offset, convert_maps):
    selection = Selection(
        score_threshold=0.5, iou_threshold=iou, max_detections=limit, extent_offset=offset
    )
    decoding = Decoding(levels=ONE_LEVEL, classes=classes)
    maps = {"s": np.zeros((1, classes, 4, 4)), "b": np.zeros((1, 4, 4, 4))}
    detector = Detector(preprocess=PLAIN, decoding=decoding, selection=selection)
    bundle = convert_maps(detector, maps, nms="plain", max_candidates=candidates)
    assert "NonMaxSuppression" not in operators(bundle.model)
    selection = Detector.model_validate(bundle.manifest.description).selection
    session, counts = with_maps_as_inputs(bundle), set()

    # Few distinct values make ties of scores and of overlaps. Sides under 0 cross the corners.
    @settings(max_examples=60)
    @given(
        seed=st.integers(0, 9999),
        highest=st.lists(st.sampled_from([0, 1, 3, 9]), min_size=1, max_size=4),
    )
    def check(seed, highest):
        random = np.random.default_rng(seed)
        logits = np.float32([random.integers(-1, top + 1, (classes, 4, 4)) for top in highest])
        sides = np.float32(random.integers(-1, 5, (len(highest), 4, 4, 4)) / 2)
        count, boxes, scores, labels = session.run(None, {"s": logits, "b": sides})
        assert boxes.shape == (len(highest), limit, 4)
        for image, (found,) in enumerate(count):
            kept = list(zip(labels[image, :found], boxes[image, :found].tolist(), strict=True))
            assert kept == by_hand(logits[image], sides[image], selection)
            assert np.all(np.diff(scores[image]) <= 0)
            assert (labels[image, found:] == -1).all()
            assert not boxes[image, found:].any()
            assert not scores[image, found:].any()
            counts.add(found)

    check()
    assert 0 in counts
    assert len(counts) > 1


def test_a_chain_that_takes_a_round_for_each_box(convert_maps):
    """Each box overlaps the next alone, so every other one is kept."""
    cells = np.arange(16).reshape(4, 4)
    x, y = np.meshgrid(range(4), range(4))
    sides = np.stack([x - cells, y, cells + 2 - x, 1 - y])[None]
    selection = Selection(score_threshold=0.1, iou_threshold=0.3, max_detections=16)
    detector = Detector(
        preprocess=PLAIN, decoding=Decoding(levels=ONE_LEVEL, classes=1), selection=selection
    )
    bundle = convert_maps(detector, {"s": 2 - cells[None, None] / 8, "b": sides}, nms="plain")
    found = run_onnx(bundle.model, np.zeros((1, 3, 32, 32), np.float32))
    assert found["boxes"][0, : found["num_dets"][0, 0], 0].tolist() == list(range(0, 128, 16))


@pytest.mark.parametrize("form", [{"nms": "standard"}, {"nms": "plain"}, {"outputs": "decoded"}])
def test_every_form_honours_the_limit_on_candidates(form, convert_maps):
    rules = Admission(drop_last_class=True, limit=30_000)
    selection = Selection(score_threshold=0, iou_threshold=1, max_detections=20, admission=rules)
    detector = Detector(
        preprocess=PLAIN, decoding=Decoding(levels=ONE_LEVEL, classes=2), selection=selection
    )
    logits = np.arange(32).reshape(1, 2, 4, 4) / 8
    maps = {"s": logits, "b": np.ones((1, 4, 4, 4))}
    bundle = convert_maps(detector, maps, max_candidates=6, **form)
    found = graphport.load(bundle)(np.zeros((32, 32, 3), np.uint8))
    np.testing.assert_allclose(found.scores, 1 / (1 + np.exp(-np.arange(15, 9, -1) / 8)), rtol=1e-6)


def test_a_limit_on_candidates_excuses_nothing_above_its_cut(checkpoint, out, monkeypatch):
    options = {"size": 64, "nms": "plain", "max_candidates": 30, "score_threshold": 0.01}
    assert graphport.convert(checkpoint, out, **options).verified

    real = nms_graph.plain_nms
    monkeypatch.setattr(nms_graph, "plain_nms", lambda *a, **k: real(*a[:4], 15, a[5], **k))
    with pytest.raises(graphport.VerificationError, match="the source finds class 0"):
        graphport.convert(checkpoint, out, max_detections=15, **options | {"iou_threshold": 0.1})
