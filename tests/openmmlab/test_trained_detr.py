"""The trained DETR of the Hugging Face Hub (Apache-2.0), put under mmdet's keys."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import graphport
from support import PHOTOS
from support.openmmlab import stock_config

pytestmark = pytest.mark.long

RENAMED = {
    r"^model\.(backbone)\.conv_encoder\.model": r"\1",
    r"^model\.input_projection": "neck.convs.0.conv",
    r"^model\.query_position_embeddings": "query_embedding",
    r"^model\.decoder\.layernorm": "decoder.post_norm",
    r"^model\.": "",
    r"self_attn_layer_norm": "norms.0",
    r"encoder_attn_layer_norm": "norms.1",
    r"^(encoder.*)final_layer_norm": r"\1norms.1",
    r"final_layer_norm": "norms.2",
    r"encoder_attn": "cross_attn",
    r"_attn\.": "_attn.attn.",
    r"\.fc1": ".ffn.layers.0.0",
    r"\.fc2": ".ffn.layers.1",
    r"^class_labels_classifier": "bbox_head.fc_cls",
    r"^bbox_predictor\.layers\.0": "bbox_head.reg_ffn.layers.0.0",
    r"^bbox_predictor\.layers\.1": "bbox_head.reg_ffn.layers.1",
    r"^bbox_predictor\.layers\.2": "bbox_head.fc_reg",
}


def save_for_mmdet(path):
    files = [
        hf_hub_download("facebook/detr-resnet-50", n) for n in ("model.safetensors", "config.json")
    ]
    weights = {}
    for key, tensor in load_file(files[0]).items():
        for pattern, replacement in RENAMED.items():
            key = re.sub(pattern, replacement, key)
        weights[key] = tensor
    for key in [key for key in weights if "q_proj." in key]:
        parts = [weights.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    names = json.loads(Path(files[1]).read_text())["id2label"]
    classes = [names[str(label)] for label in range(91)]
    torch.save({"state_dict": weights, "meta": {"dataset_meta": {"classes": classes}}}, path)
    return path


def test_padded_images_of_one_batch_give_what_they_give_unpadded(tmp_path, out):
    bundle = graphport.convert(
        save_for_mmdet(tmp_path / "detr.pth"),
        out,
        config=stock_config("mmdet", "detr/detr_r50_8xb2-150e_coco.py"),
        cfg_options="model.bbox_head.num_classes=91",
        size="224..448",
        batch="dynamic",
    )
    assert bundle.verified
    by_name = {photo.stem: cv2.imread(str(photo)) for photo in PHOTOS}
    photos = [cv2.resize(by_name["cat"], (448, 288)), cv2.resize(by_name["astronaut"], (288, 448))]
    padded = graphport.load(bundle, size=448)(photos)
    assert [each.names[0] for each in padded] == ["cat", "person"]
    for photo, found in zip(photos, padded, strict=True):
        alone = graphport.load(bundle, size=photo.shape[:2])(photo)
        assert min(found.scores[0], alone.scores[0]) > 0.9
        # The backbone sees the padding, in mmdet too, so the two are near and not equal.
        assert np.abs(found.boxes[0] - alone.boxes[0]).max() < 0.03 * 448
