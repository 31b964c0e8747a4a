"""Each kind of network in each form, held to the trained form by verification."""

import cv2
import numpy as np
import onnx
import pytest
import torch
from pycocotools import mask as coco_mask

import graphport
from graphport_torch.pooling import AdaptiveMaxPool
from support import PHOTOS, recipe, yolo_world
from support.running import cli_json, declared, operators, run_onnx, statuses

FREE = {"size": "dynamic", "batch": "dynamic", "opset": 11}


def save(folder, *, v1=False, masks=False, **kinds):
    weights = yolo_world.state_dict(v1=v1, masks=masks, **kinds)
    values = yolo_world.config(v1=v1, masks=masks)
    if kinds.get("efficient"):
        values["model"]["neck"]["block_cfg"]["type"] = "EfficientCSPLayerWithTwoConv"
    return yolo_world.save(folder / "model.pth", weights, values)


def images(count, side=96):
    return np.random.default_rng(0).random((count, 3, side, side), np.float32)


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        ({}, {"outputs": "final", "add_padding": True, "embed_preprocess": True}),
        ({"v1": True}, {"outputs": "raw"}),
        pytest.param(
            {"v1": True}, {"outputs": "decoded", "runtime_texts": True}, marks=pytest.mark.long
        ),
        ({"v1": True, "masks": True}, {"outputs": "final", "runtime_texts": True}),
        ({"masks": True}, {"outputs": "raw", "runtime_texts": True, "add_padding": True}),
        pytest.param({"masks": True}, {"outputs": "decoded"}, marks=pytest.mark.long),
        ({"efficient": True}, {"runtime_texts": True, "efficient_neck_silu": False}),
        ({"prompts": 4}, {"outputs": "final"}),
    ],
    ids=str,
)
def test_any_batch_and_size_in_opset_11(kinds, options, tmp_path, out):
    texts = {} if "prompts" in kinds else {"texts": "cat,dog,bird"}
    bundle = graphport.convert(save(tmp_path, **kinds), out, **FREE, **texts, **options)
    assert bundle.verified
    assert {"batch", "network", "selection"} <= set(statuses(bundle))
    assert {"batch", "height", "width"} <= set(declared(bundle.model)["images"])
    assert "Einsum" not in operators(bundle.model)


@pytest.mark.long
def test_the_dynamo_exporter_takes_v1_with_runtime_texts(tmp_path, out):
    options = {"texts": "cat,dog", "runtime_texts": True, "exporter": "dynamo", "batch": "dynamic"}
    assert graphport.convert(save(tmp_path, v1=True), out, **options).verified


def test_fixed_texts_leave_no_text_arithmetic_in_the_network(world, embeddings, out):
    bundle = graphport.convert(world, out, text_embeddings=embeddings, outputs="raw")
    assert not operators(bundle.model) & {"MatMul", "Gemm", "Sqrt", "BatchNormalization"}


def test_a_reparameterized_checkpoint_equals_its_original(world, embeddings, tmp_path):
    """It still embeds the original's config, as upstream's tool leaves it."""
    weights = yolo_world.reparameterized(yolo_world.state_dict(), np.load(embeddings))
    folded = yolo_world.save(tmp_path / "rep.pth", weights)
    one = graphport.convert(folded, tmp_path / "a", outputs="decoded", class_names="a,b,c", **FREE)
    other = graphport.convert(world, tmp_path / "b", outputs="decoded", text_embeddings=embeddings)
    assert one.manifest.labels == ("a", "b", "c")
    expected = run_onnx(other.model, images(1))
    for name, array in run_onnx(one.model, images(1)).items():
        assert recipe.error(array, expected[name]) < 1e-4


def test_the_older_efficient_neck_has_a_silu_in_each_block(embeddings, tmp_path):
    def sigmoids(name, **options):
        source = save(tmp_path, efficient=True)
        bundle = graphport.convert(
            source, tmp_path / name, text_embeddings=embeddings, outputs="raw", **options
        )
        return [node.op_type for node in onnx.load(bundle.model).graph.node].count("Sigmoid")

    with pytest.raises(graphport.RequestError, match="efficient neck's activation"):
        sigmoids("guessed")
    new = sigmoids("new", efficient_neck_silu=False)
    assert sigmoids("old", efficient_neck_silu=True) == new + 4


@pytest.mark.parametrize("outputs", [pytest.param("raw", marks=pytest.mark.long), "final"])
def test_the_padding_prompt_reaches_the_network_and_is_never_a_detection(outputs, world, tmp_path):
    """Against a model whose third text has the padding prompt's features."""
    options = {"outputs": outputs, "max_detections": 1000, "verify": False}
    padded = graphport.convert(
        world, tmp_path / "a", texts="cat,dog", add_padding=True, runtime_texts=True, **options
    )
    features = padded.file("texts/features.npy")
    three = graphport.convert(world, tmp_path / "b", text_embeddings=features, **options)
    plain = graphport.convert(world, tmp_path / "c", texts="cat,dog", **options)
    found, with_third, without = (
        graphport.load(each)(PHOTOS[0]) for each in (padded, three, plain)
    )
    assert set(with_third.labels) == {0, 1, 2}
    assert set(found.labels) == {0, 1}
    assert found.scores == pytest.approx(with_third.scores[with_third.labels < 2], abs=1e-5)
    assert found.scores[:20] != pytest.approx(without.scores[:20], abs=1e-5)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    return graphport.convert(save(folder, masks=True), folder / "out", texts="cat,dog")


def test_masks_are_in_the_graph_and_in_the_results(segmenter, tmp_path):
    assert declared(segmenter.model)["masks"] == [1, 30, 24, 24]
    found = graphport.load(segmenter)(PHOTOS[1])
    masks = np.asarray(found.masks)
    assert masks.shape == (30, *cv2.imread(str(PHOTOS[1])).shape[:2])
    assert 0.02 < masks.mean() < 0.98
    assert len(found.above(found.scores[4]).masks) == 5

    (entry,) = cli_json("run", segmenter.path, PHOTOS[1], "--draw", tmp_path)
    decoded = [coco_mask.decode(each["mask"]) for each in entry["detections"]]
    assert np.array_equal(decoded, masks)
    assert (tmp_path / PHOTOS[1].name).is_file()


def test_wrong_masks_fail_verification(segmenter, install, out):
    install("swapper", source=SWAPPER)
    with pytest.raises(graphport.VerificationError, match="the mask of detection"):
        graphport.convert(segmenter, out)


SWAPPER = """
import onnx
from graphport.plugin import Pass, hookimpl
GRAPHPORT_API = 1

def swap(graph, conversion):
    graph = onnx.load_from_string(graph.SerializeToString())
    for node in graph.graph.node:
        if node.name.startswith("masks/Sigmoid"):
            node.op_type = "Tanh"
    return graph

@hookimpl
def graphport_passes():
    yield Pass(name="swap", summary="", run=swap)
"""


def test_adaptive_max_pooling_is_exact_at_any_size(out):
    example = torch.zeros(1, 3, 20, 20)
    model = graphport.convert(
        AdaptiveMaxPool(3), out, example_inputs=example, size="dynamic", opset=11
    )
    for sides in ((20, 20), (7, 41)):
        x = np.random.default_rng(0).standard_normal((1, 3, *sides), np.float32)
        (pooled,) = run_onnx(model.model, x).values()
        np.testing.assert_array_equal(pooled, torch.nn.AdaptiveMaxPool2d(3)(torch.from_numpy(x)))
