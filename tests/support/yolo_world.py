"""YOLO-World checkpoints with upstream's keys and synthetic weights, a tenth of S in size."""

import pprint

import torch

from support import recipe

TEXT_WIDTH = 32
GAINS = {"backbone": 1.5, "neck": 1.4, "bbox_head": 1.5}
# The widths and heads of the neck's levels, for a width factor of 1/8.
_WIDTHS, _HEADS = (32, 64, 128), (1, 2, 4)
_HEAD = "bbox_head.head_module."


def _unit(name, inputs, outputs, kernel):
    return {
        f"{name}.conv.weight": (outputs, inputs, kernel, kernel),
        **_norm(f"{name}.bn", outputs),
    }


def _norm(name, width):
    parts = ("weight", "bias", "running_mean", "running_var")
    return {f"{name}.{part}": (width,) for part in parts} | {f"{name}.num_batches_tracked": ()}


def _biased(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _split(name, inputs, width, depth, extra=0):
    half = width // 2
    keys = _unit(f"{name}.main_conv", inputs, width, 1)
    keys |= _unit(f"{name}.final_conv", (depth + 2 + extra) * half, width, 1)
    for block in range(depth):
        keys |= _unit(f"{name}.blocks.{block}.conv1", half, half, 3)
        keys |= _unit(f"{name}.blocks.{block}.conv2", half, half, 3)
    return keys


def _branch(name, inputs, hidden, outputs):
    units = _unit(f"{name}.0", inputs, hidden, 3) | _unit(f"{name}.1", hidden, hidden, 3)
    return units | _biased(f"{name}.2", outputs, hidden, 1, 1)


def _backbone():
    root = "backbone.image_model."
    keys = _unit(f"{root}stem", 3, 8, 3)
    for stage, (width, depth) in enumerate(zip((16, *_WIDTHS), (1, 2, 2, 1), strict=True), 1):
        keys |= _unit(f"{root}stage{stage}.0", width // 2, width, 3)
        keys |= _split(f"{root}stage{stage}.1", width, width, depth)
    pyramid = f"{root}stage4.2"
    return keys | _unit(f"{pyramid}.conv1", 128, 64, 1) | _unit(f"{pyramid}.conv2", 256, 128, 1)


def _neck(efficient, v1):
    keys = _unit("neck.downsample_layers.0", 32, 32, 3)
    keys |= _unit("neck.downsample_layers.1", 64, 64, 3)
    blocks = {"top_down_layers.0": (192, 1), "top_down_layers.1": (96, 0)}
    blocks |= {"bottom_up_layers.0": (96, 1), "bottom_up_layers.1": (192, 2)}
    for name, (inputs, level) in blocks.items():
        half, attention = _WIDTHS[level] // 2, f"neck.{name}.attn_block"
        keys |= _split(f"neck.{name}", inputs, _WIDTHS[level], 1, extra=1)
        keys |= _unit(f"{attention}.project_conv", half, half, 3)
        if not efficient:
            keys |= {f"{attention}.bias": (_HEADS[level],)}
            keys |= _biased(f"{attention}.guide_fc", half, TEXT_WIDTH)
    if v1:
        root = "neck.text_enhancer"
        for level, width in enumerate(_WIDTHS):
            keys |= _biased(f"{root}.projections.{level}.conv", 64, width, 1, 1)
        for name, width in (("query", TEXT_WIDTH), ("key", 64), ("value", 64)):
            keys |= _biased(f"{root}.{name}.0", width) | _biased(f"{root}.{name}.1", 64, width)
        keys |= _biased(f"{root}.proj", TEXT_WIDTH, 64)
    return keys


def _head(v1, masks):
    keys = {}
    for level, width in enumerate(_WIDTHS):
        keys |= _branch(f"{_HEAD}cls_preds.{level}", width, 32, TEXT_WIDTH)
        keys |= _branch(f"{_HEAD}reg_preds.{level}", width, 64, 64)
        contrast = f"{_HEAD}cls_contrasts.{level}"
        keys |= {f"{contrast}.bias": (), f"{contrast}.logit_scale": ()}
        keys |= {} if v1 else _norm(f"{contrast}.norm", TEXT_WIDTH)
        keys |= _branch(f"{_HEAD}seg_preds.{level}", width, 8, 8) if masks else {}
    if masks:
        keys |= _unit(f"{_HEAD}proto_pred.conv1", 32, 16, 3)
        keys |= _unit(f"{_HEAD}proto_pred.conv2", 16, 16, 3)
        keys |= _unit(f"{_HEAD}proto_pred.conv3", 16, 8, 1)
    return keys


def _tower():
    root = "backbone.text_model.model.text_model"
    keys = {f"{root}.embeddings.token_embedding.weight": (49408, 64)}
    keys |= {f"{root}.embeddings.position_embedding.weight": (77, 64)}
    layer = f"{root}.encoder.layers.0"
    for name in ("q", "k", "v", "out"):
        keys |= _biased(f"{layer}.self_attn.{name}_proj", 64, 64)
    keys |= _biased(f"{layer}.layer_norm1", 64) | _biased(f"{layer}.layer_norm2", 64)
    keys |= _biased(f"{layer}.mlp.fc1", 128, 64) | _biased(f"{layer}.mlp.fc2", 64, 128)
    keys |= _biased(f"{root}.final_layer_norm", 64)
    return keys | {"backbone.text_model.model.text_projection.weight": (TEXT_WIDTH, 64)}


def from_shapes(shapes, gains=GAINS, logit_scale=0.0):
    return {
        key: torch.from_numpy(recipe.weight(key, shape, gains, logit_scale))
        for key, shape in shapes.items()
    }


def state_dict(*, v1=False, efficient=False, masks=False, tower=True, prompts=0):
    shapes = _backbone() | _neck(efficient, v1) | _head(v1, masks)
    if prompts:
        shapes["embeddings"] = (prompts, TEXT_WIDTH)
    elif tower:
        shapes |= _tower()
    # These scales keep the scores well below 1, where they would tie.
    return from_shapes(shapes, logit_scale=2.0 if v1 else -2.0)


def reparameterized(weights, features):
    """v2's weights with these text features folded in, under the keys that upstream gives them."""
    folded = {key: value for key, value in weights.items() if "text_model" not in key}
    features = torch.from_numpy(features)
    for key in weights:
        if key.endswith(".logit_scale"):
            root = key.removesuffix("logit_scale")
            folded[f"{root}conv.weight"] = (features * folded.pop(key).exp())[..., None, None]
            folded[f"{root}conv.bias"] = folded.pop(f"{root}bias").repeat(len(features))
        elif key.endswith(".guide_fc.weight"):
            root = key.removesuffix("guide_fc.weight")
            guides = features @ folded.pop(key).T + folded.pop(f"{root}guide_fc.bias")
            for head, part in enumerate(guides.chunk(len(folded[f"{root}bias"]), 1)):
                folded[f"{root}guide_convs.{head}.weight"] = part[..., None, None].clone()
    return folded


def config(*, v1=False, masks=False, folded=False, size=96):
    """The config of those weights."""
    factors = {"deepen_factor": 0.33, "widen_factor": 0.125}
    neck = {"type": "YOLOWorldDualPAFPN" if v1 else "YOLOWorldPAFPN", **factors}
    neck |= {"out_channels": [256, 512, 1024], "embed_channels": [128, 256, 512]}
    block = f"{'RepConv' * folded}MaxSigmoidCSPLayerWithTwoConv"
    neck |= {"num_heads": [8, 16, 32], "block_cfg": {"type": block}}
    neck |= {"text_enhancder": {"embed_channels": 64, "num_heads": 4}} if v1 else {}
    head = {"type": f"{'Rep' * folded}YOLOWorld{'Seg' * masks}HeadModule", "widen_factor": 0.125}
    head |= {"in_channels": [256, 512, 1024], "num_classes": 20, "embed_dims": TEXT_WIDTH}
    head |= {"use_bn_head": not v1} | ({"mask_channels": 8, "proto_channels": 16} if masks else {})
    backbone = {"type": "YOLOv8CSPDarknet", **factors}
    return {
        "model": {
            "type": "SimpleYOLOWorldDetector" if folded else "YOLOWorldDetector",
            "mm_neck": True,
            "backbone": {"type": "MultiModalYOLOBackbone", "image_model": backbone},
            "neck": neck,
            "bbox_head": {"type": "YOLOWorldHead", "head_module": head},
            "test_cfg": {"max_per_img": 30},
        },
        "test_pipeline": [
            {"type": "LoadImageFromFile"},
            {"type": "YOLOv5KeepRatioResize", "scale": (size, size)},
            {"type": "LetterResize", "scale": (size, size), "pad_val": {"img": 114}},
        ],
    }


def config_text(values):
    return "".join(f"{key} = {pprint.pformat(value)}\n" for key, value in values.items())


def save(path, weights=None, values=None, **meta):
    """A checkpoint with its config embedded. By default v2 with a text tower, at 96 x 96."""
    meta = {"cfg": config_text(values or config()), **meta}
    torch.save({"meta": meta, "state_dict": weights or state_dict()}, path)
    return path
