"""Thin versions of mmseg's stock models, against mmseg's own inference."""

import cv2
import numpy as np
import onnx
import pytest
import torch

import graphport
from graphport.graphs import all_nodes
from support import PHOTOS
from support.openmmlab import seeded_checkpoint
from support.running import declared

pytestmark = pytest.mark.filterwarnings("ignore")

FCN = "fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py"
THIN = {
    "model.backbone.stem_channels": 4,
    "model.backbone.base_channels": 4,
    "model.decode_head.in_channels": 32,
    "model.decode_head.channels": 8,
    "model.auxiliary_head": None,
    "test_dataloader.dataset.pipeline.1.scale": (128, 64),
}
SLIDE = {"model.test_cfg": {"mode": "slide", "crop_size": (32, 48), "stride": (13, 48)}}
OWN_CLASSES = """
from mmseg.models import EncoderDecoder, FCNHead
from mmseg.registry import MODELS

@MODELS.register_module(force=True)
class ContraryHead(FCNHead):
    def predict_by_feat(self, logits, metas):
        return -super().predict_by_feat(logits, metas)

@MODELS.register_module(force=True)
class Mirrored(EncoderDecoder):
    def whole_inference(self, inputs, metas):
        return super().whole_inference(inputs.flip(3), metas).flip(3)
"""


@pytest.fixture(scope="module")
def fcn(tmp_path_factory):
    return seeded_checkpoint(tmp_path_factory.mktemp("fcn") / "fcn.pth", "mmseg", FCN, THIN)


def own_mask(checkpoint, image):
    """As mmseg's inference_model does it, with none of graphport."""
    from mmengine import MODELS, Config, DefaultScope
    from mmengine.dataset import Compose
    from mmengine.model import revert_sync_batchnorm

    stored = torch.load(checkpoint)
    config = Config.fromstring(stored["meta"]["cfg"], ".py")
    with DefaultScope.overwrite_default_scope("mmseg"), torch.no_grad():
        model = revert_sync_batchnorm(MODELS.build(config.model)).eval()
        model.load_state_dict(stored["state_dict"])
        _, resize, _, pack = config.test_dataloader.dataset.pipeline
        data = Compose([resize, pack])({"img": image, "ori_shape": image.shape[:2]})
        (result,) = model.test_step({key: [value] for key, value in data.items()})
    return result.pred_sem_seg.data[0].numpy()


@pytest.mark.parametrize(
    "changes",
    [
        {"model.decode_head.align_corners": True},
        SLIDE,
        {"model.decode_head": {"num_classes": 2, "out_channels": 1, "threshold": 0.6}},
    ],
    ids=["whole", "slide", "one-channel"],
)
def test_the_mask_is_that_of_mmseg(tmp_path, out, changes):
    checkpoint = seeded_checkpoint(tmp_path / "model.pth", "mmseg", FCN, changes | THIN)
    bundle = graphport.convert(checkpoint, out, outputs="decoded", batch="dynamic", opset=11)
    assert bundle.verified
    assert declared(bundle.model)["images"] == ["batch", 3, "height", "width"]
    image = cv2.resize(cv2.imread(str(PHOTOS[0])), (90, 150))
    wanted = own_mask(checkpoint, image)
    assert len(np.unique(wanted)) > 1
    assert np.count_nonzero(graphport.load(bundle)(image).mask != wanted) <= 2  # ties


def convolutions(bundle):
    """How many there are outside of loops, and how many in all."""
    graph = onnx.load(bundle.model)
    return [sum(n.op_type == "Conv" for n in each) for each in (graph.graph.node, all_nodes(graph))]


def test_windows_run_in_a_loop_where_the_backend_can_and_else_as_a_batch(tmp_path, out):
    checkpoint = seeded_checkpoint(tmp_path / "model.pth", "mmseg", FCN, SLIDE | THIN)
    options = {"size": (64, 100), "batch": 2, "embed_preprocess": True}
    looped = graphport.convert(checkpoint, out, backend=["onnxruntime", "openvino"], **options)
    assert looped.verified
    outside, every = convolutions(looped)
    assert outside == 0 < every
    target = {"backend": "tensorrt", "tensorrt_version": "10.3", "prepare_only": True}
    batched = graphport.convert(looped.path, tmp_path / "batched", **target)
    assert convolutions(batched) == [every, every]
    assert "Compress" not in {node.op_type for node in onnx.load(batched.model).graph.node}


def test_a_fixed_size_pads_and_the_raw_logits_are_the_heads(fcn, out):
    bundle = graphport.convert(fcn, out, size=96, outputs="raw")
    assert bundle.verified
    assert declared(bundle.model)["logits"] == [1, 19, 12, 12]
    assert graphport.load(bundle)(np.zeros((30, 60, 3), np.uint8)).mask.shape == (30, 60)


def test_a_cascade_is_followed_to_its_last_head(tmp_path, out):
    config = "ocrnet/ocrnet_r101-d8_4xb2-40k_cityscapes-512x1024.py"
    changes = {key: value for key, value in THIN.items() if "decode_head" not in key} | {
        "model.backbone.depth": 18,
        "model.decode_head.0": {"in_channels": 16, "channels": 8},
        "model.decode_head.1": {"in_channels": 32, "channels": 8, "ocr_channels": 8},
    }
    checkpoint = seeded_checkpoint(tmp_path / "model.pth", "mmseg", config, changes)
    assert graphport.convert(checkpoint, out, size=64).verified


@pytest.mark.parametrize("batch", [1, "dynamic"])
def test_pointrend_is_verified_with_its_choice_of_points(tmp_path, out, batch):
    config = "point_rend/pointrend_r50_4xb2-80k_cityscapes-512x1024.py"
    changes = {key: value for key, value in THIN.items() if "_head" not in key} | {
        "model.backbone.depth": 18,
        "model.neck": {"in_channels": [4, 8, 16, 32], "out_channels": 8},
        "model.decode_head.0": {"in_channels": [8] * 4, "channels": 8},
        "model.decode_head.1": {"in_channels": [8], "channels": 8},
        "model.test_cfg.subdivision_num_points": 100,
    }
    checkpoint = seeded_checkpoint(tmp_path / "model.pth", "mmseg", config, changes)
    bundle = graphport.convert(checkpoint, out, batch=batch)
    assert ("refinement", "passed") in {(each.name, each.status) for each in bundle.manifest.checks}


def test_a_subclass_is_followed_or_refused(fcn, site, out):
    (site / "own_segmenters.py").write_text(OWN_CLASSES)

    def convert(change):
        changes = [change, "custom_imports.imports=[own_segmenters]"]
        return graphport.convert(fcn, out, size=64, cfg_options=changes, trust_config=True)

    assert convert("model.decode_head.type=ContraryHead").verified
    with pytest.raises(graphport.RequestError, match="Mirrored has its own whole_inference"):
        convert("model.type=Mirrored")


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        (["model.test_cfg.mode=slide"], 64, r"model\.test_cfg\.mode=whole"),
        (
            [
                f"model.test_cfg.{each}"
                for each in ("mode=slide", "crop_size=(48,48)", "stride=(8,8)")
            ],
            40,
            "takes sides from 48 up",
        ),
    ],
)
def test_windows_that_cannot_slide_are_refused(fcn, out, changes, size, message):
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(fcn, out, size=size, cfg_options=changes)


def test_a_head_that_branches_on_the_size_gets_one_size(tmp_path, out):
    config = "isanet/isanet_r50-d8_4xb2-40k_cityscapes-512x1024.py"
    changes = THIN | {"model.backbone.depth": 18, "model.decode_head.isa_channels": 8}
    checkpoint = seeded_checkpoint(tmp_path / "model.pth", "mmseg", config, changes)
    with pytest.raises(graphport.RequestError, match="--size 64x128"):
        graphport.convert(checkpoint, out, size="dynamic")
    assert declared(graphport.convert(checkpoint, out).model)["mask"] == [1, 64, 128]


@pytest.mark.parametrize(
    ("change", "reduced"),
    [
        ("type=CityscapesDataset", False),
        ("type=ADE20KDataset", True),
        ("pipeline.2.reduce_zero_label=True", True),
    ],
)
def test_reduce_zero_label_comes_from_the_dataset(fcn, out, change, reduced):
    bundle = graphport.convert(
        fcn, out, size=32, verify=False, cfg_options=[f"test_dataloader.dataset.{change}"]
    )
    assert bundle.manifest.description["reduce_zero_label"] is reduced
