"""Tiny seeded models of transformers, saved as folders."""

import torch
import transformers as tf

from support.seeded import photos, settle

LABELS = {"id2label": {0: "cat", 1: "dog", 2: "cup"}}
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
DINO = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 32], "depths": [1, 1, 1, 1]}
DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 20, **LABELS}
ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 32}
HYBRID = {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3, **ENCODER, **DECODER}
SQUARE, VARYING = {"height": 128, "width": 128}, {"shortest_edge": 96, "longest_edge": 160}
STAGES = {"out_indices": [2, 3, 4]}


def _rt_detr(config):
    backbone = tf.RTDetrResNetConfig(**RESNET, **STAGES)
    return config(backbone_config=backbone, encoder_in_channels=[16, 32, 32], **HYBRID)


def _d_fine():
    backbone = tf.HGNetV2Config(
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 16, 16, 32],
        stage_mid_channels=[8, 8, 8, 8],
        stage_out_channels=[16, 16, 32, 32],
        hidden_sizes=[16, 16, 32, 32],
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        **STAGES,
    )
    return tf.DFineConfig(backbone_config=backbone, encoder_in_channels=[16, 32, 32], **HYBRID)


def _rf_detr():
    sizes = {"image_size": 128, "patch_size": 16, "num_windows": 2}
    backbone = tf.RfDetrDinov2Config(**DINO | sizes, **STAGES)
    return tf.RfDetrConfig(backbone_config=backbone, group_detr=2, **DECODER)


def _depth_anything():
    backbone = tf.Dinov2Config(**DINO, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    widths = {"reassemble_hidden_size": 32, "fusion_hidden_size": 8, "head_hidden_size": 8}
    return tf.DepthAnythingConfig(backbone_config=backbone, neck_hidden_sizes=[8] * 4, **widths)


#: Each family's architecture, config and processor.
FAMILIES = {
    "resnet": lambda: (
        "ResNetForImageClassification",
        tf.ResNetConfig(**RESNET, **LABELS),
        tf.ConvNextImageProcessorPil(size={"shortest_edge": 64}),
    ),
    "vit": lambda: (
        "ViTForImageClassification",
        tf.ViTConfig(image_size=64, problem_type="multi_label_classification", **VIT, **LABELS),
        tf.ViTImageProcessorPil(size={"height": 64, "width": 64}),
    ),
    "dinov2": lambda: (
        "Dinov2Model",
        tf.Dinov2Config(**DINO),
        tf.BitImageProcessorPil(size={"shortest_edge": 80}, crop_size={"height": 70, "width": 70}),
    ),
    "dinov3": lambda: (
        "DINOv3ViTModel",
        tf.DINOv3ViTConfig(num_register_tokens=4, **VIT),
        tf.DINOv3ViTImageProcessor(size=SQUARE),
    ),
    "clip": lambda: (
        "CLIPModel",
        tf.CLIPConfig(text_config=VIT, vision_config=VIT, projection_dim=16),
        tf.CLIPImageProcessorPil(),
    ),
    "detr": lambda: (
        "DetrForObjectDetection",
        tf.DetrConfig(backbone_config=tf.ResNetConfig(**RESNET), **ENCODER, **DECODER),
        tf.DetrImageProcessorPil(size=VARYING),
    ),
    "yolos": lambda: (
        "YolosForObjectDetection",
        tf.YolosConfig(image_size=[96, 160], num_detection_tokens=20, **VIT, **LABELS),
        tf.YolosImageProcessorPil(size=VARYING),
    ),
    "rt-detr": lambda: (
        "RTDetrForObjectDetection",
        _rt_detr(tf.RTDetrConfig),
        tf.RTDetrImageProcessorPil(size=SQUARE),
    ),
    "rt-detr-v2": lambda: (
        "RTDetrV2ForObjectDetection",
        _rt_detr(tf.RTDetrV2Config),
        tf.RTDetrImageProcessorPil(size=SQUARE),
    ),
    "d-fine": lambda: (
        "DFineForObjectDetection",
        _d_fine(),
        tf.RTDetrImageProcessorPil(size=SQUARE),
    ),
    "rf-detr": lambda: (
        "RfDetrForObjectDetection",
        _rf_detr(),
        tf.RfDetrImageProcessor(size=SQUARE),
    ),
    "segformer": lambda: (
        "SegformerForSemanticSegmentation",
        tf.SegformerConfig(
            depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=16, **LABELS
        ),
        tf.SegformerImageProcessorPil(size=SQUARE),
    ),
    "segformer-encoder": lambda: (
        "SegformerModel",
        tf.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 16, 40, 64]),
        tf.SegformerImageProcessorPil(size=SQUARE),
    ),
    "depth-anything": lambda: (
        "DepthAnythingForDepthEstimation",
        _depth_anything(),
        tf.DPTImageProcessorPil(
            size={"height": 84, "width": 84}, keep_aspect_ratio=True, ensure_multiple_of=14
        ),
    ),
    "owlvit": lambda: (
        "OwlViTForObjectDetection",
        tf.OwlViTConfig(
            text_config=VIT | {"vocab_size": 515, "max_position_embeddings": 32},
            vision_config=VIT | {"image_size": 128},
            projection_dim=32,
        ),
        tf.OwlViTProcessor(tf.OwlViTImageProcessorPil(size=SQUARE), _tokenizer()),
    ),
}


def _tokenizer():
    """CLIP's, with one merge."""
    kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
    singles = [*map(chr, kept), *map(chr, range(256, 324))]
    symbols = [
        *singles,
        *(each + "</w>" for each in singles),
        "ca",
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    return tf.CLIPTokenizer({each: number for number, each in enumerate(symbols)}, [("c", "a")])


def seeded(family):
    """transformers starts some layers at 0, and others so small that no image has an effect."""
    architecture, config, processor = FAMILIES[family]()
    torch.manual_seed(0)
    model = getattr(tf, architecture)(config).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            layer.weight.data.normal_(0, layer.weight[0].numel() ** -0.5)
            if layer.bias is not None:
                layer.bias.data.clamp_(-1, 1)
    for name, parameter in model.named_parameters():
        if name.endswith(("detection_tokens", "query_position_embeddings.weight")):
            parameter.data.normal_(0, 3)
        elif name == "head.conv3.bias":  # a ReLU follows
            parameter.data.fill_(3)
    if any(hasattr(each, "running_var") for each in model.modules()):
        settle(model, lambda each: each(photos(128, 128)))
    return model, processor


def save(family, folder):
    for part in seeded(family):
        part.save_pretrained(folder / family)
    return folder / family
