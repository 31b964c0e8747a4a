"""``yolo-world``: the upstream script's command line, as a request for the pipeline."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import graphport
from graphport.plugin import (
    Contract,
    FileLayout,
    RequestError,
    ScriptParser,
    Shell,
    find_record,
    note,
)
from graphport_yolo_world._contracts import PRE_TOPK, attach_batched

# The contract of each backend's full model, where it has one.
_WITH_NMS = {
    "onnxruntime": "nms",
    "openvino": "nms",
    "tensorrt8": "tensorrt8",
    "tensorrt7": "tensorrt7",
}
_CHANNELS_LAST = ("ncnn", "torchscript", "horizonx3")
_CHANNELS_FIRST = ("ax620a", "coreml", "pplnn", "rknn", "tvm")
_NMS_DEFAULTS = {"keep_topk": 100, "iou_threshold": 0.65, "score_threshold": 0.25}
# The script has thresholds of its own, and never reads these two.
_EVERY_CANDIDATE = ("model.test_cfg.multi_label=True", "model.test_cfg.nms_pre=-1")
_COUNTERPARTS = {
    "--config": "CONFIG",
    "--texts": "--custom-text",
    "--size": "--img-size",
    "--batch": "--batch-size",
    "--max-detections": "--keep-topk",
}


def _parser(shell: Shell) -> ScriptParser:
    parser = ScriptParser(
        shell, "yolo-world", "Write a YOLO-World checkpoint as an ONNX file with fixed texts."
    )
    add = parser.add_argument
    add("config", type=Path, help="the model's config file")
    add("checkpoint", type=Path, help="its checkpoint")
    add("--custom-text", type=Path, help="JSON, or a text on each line; default: its classes")
    add("--add-padding", action="store_true", help="add the blank prompt, as a last column")
    add("--model-only", action="store_true", help="a map of logits and distances for each stride")
    add("--without-nms", action="store_true", help="scores, and boxes in pixels")
    add("--without-bbox-decoder", action="store_true", help="scores, and distances in strides")
    add("--work-dir", type=Path, default=Path("work_dirs"), help="default: ./work_dirs")
    add("--img-size", type=int, nargs="+", default=[640], help="H W, or one side; default: 640")
    add("--batch-size", type=int, default=1, help="default: 1")
    add("--device", help="has no effect: the file is always made on the CPU")
    add("--simplify", action="store_true", help="simplify the graph with onnxsim")
    add("--opset", type=int, default=11, help="default: 11")
    add(
        "--backend",
        type=str.lower,
        choices=[*_WITH_NMS, *_CHANNELS_LAST, *_CHANNELS_FIRST],
        default="onnxruntime",
        help="picks the file's layout, which is always ONNX; default: onnxruntime",
    )
    add("--pre-topk", type=int, help=f"candidates for tensorrt7's NMS; default: {PRE_TOPK}")
    add("--keep-topk", type=int, help="most detections in an image; default: 100")
    add("--iou-threshold", type=float, help="overlap above which NMS drops a box; default: 0.65")
    add("--score-threshold", type=float, help="lowest score of a detection; default: 0.25")
    add("--text-embeddings", type=Path, help="the texts' features, computed elsewhere (.npy)")
    add("--class-names", help="names of the prompts that a model has in its weights")
    add(
        "--efficient-neck-silu",
        action=argparse.BooleanOptionalAction,
        help="whether the model's efficient neck has a SiLU, as those from before 9 May 2024 do",
    )
    add("--images", type=Path, help="images to verify with, beside the shipped photos")
    add(
        "--ignore-embedded-config",
        action="store_true",
        help="use CONFIG even if the config in the checkpoint differs",
    )
    parser.add_verdict_flags()
    add("--trust-config", action="store_true", help="execute a config that cannot be read as data")
    add("--no-verify", action="store_true", help="do not check the file against PyTorch")
    add("--max-drop", type=float, help="has no effect: the file is FP32, and must match the source")
    return parser


def run(arguments: Sequence[str], shell: Shell) -> None:
    parser = _parser(shell)
    with parser.adapt_advice(_COUNTERPARTS):
        _run(parser.parse_args(arguments), shell)


def _run(given: argparse.Namespace, shell: Shell) -> None:
    _check(given)
    layout = _layout(given)
    with_nms = layout in _WITH_NMS.values()
    _note_ignored_flags(given, layout, with_nms)
    contract = find_record(Contract, f"yolo-world-{layout}")
    if layout == "tensorrt7" and given.pre_topk:
        contract = replace(contract, attach=partial(attach_batched, pre_topk=given.pre_topk))
    nms = {
        name: default if getattr(given, name) is None else getattr(given, name)
        for name, default in _NMS_DEFAULTS.items()
    }
    bundle = graphport.convert(
        given.checkpoint,
        FileLayout(given.work_dir / f"{given.checkpoint.stem}.onnx"),
        contract=contract,
        loader="yolo-world",
        config=given.config,
        cfg_options=_EVERY_CANDIDATE,
        trust_config=given.trust_config or None,
        texts=given.custom_text,
        text_embeddings=given.text_embeddings,
        class_names=given.class_names,
        add_padding=given.add_padding or None,
        efficient_neck_silu=given.efficient_neck_silu,
        images=given.images,
        ignore_embedded_config=given.ignore_embedded_config or None,
        accept_assumptions=given.accept_assumptions or None,
        replace=given.replace or None,
        size=(given.img_size[0], given.img_size[-1]),
        batch=given.batch_size,
        opset=given.opset,
        simplify=given.simplify,
        outputs="final" if with_nms else "decoded",
        max_detections=nms.pop("keep_topk"),
        **nms,
        verify=not given.no_verify,
    )
    shell.report(bundle)


def _check(given: argparse.Namespace) -> None:
    if len(given.img_size) > 2:
        raise RequestError("--img-size takes one or two numbers.", "Give the height and the width.")
    counts = {
        "--img-size": min(given.img_size),
        "--batch-size": given.batch_size,
        "--pre-topk": given.pre_topk,
        "--keep-topk": given.keep_topk,
    }
    for flag, value in counts.items():
        if value is not None and value < 1:
            raise RequestError(f"{flag} cannot be {value}.", "Give a number from 1 up.")
    if given.device and not re.fullmatch(r"(cpu|cuda|mps|xpu|npu)(:\d+)?", given.device):
        raise RequestError(f"There is no device {given.device!r}.", "Leave --device out.")


def _layout(given: argparse.Namespace) -> str:
    """The first of upstream's modes that applies."""
    modes = {
        "--model-only": given.model_only,
        "--without-bbox-decoder": given.without_bbox_decoder,
        "--without-nms": given.without_nms,
    }
    asked = [flag for flag, on in modes.items() if on]
    if given.backend not in _WITH_NMS and not given.model_only:
        note(f"--backend {given.backend} takes no post-processing, so the file is model-only.")
        asked.insert(0, "--model-only")
    if len(asked) > 1:
        note(f"{asked[0]} takes priority over {' and '.join(asked[1:])}.")
    if not asked:
        return _WITH_NMS[given.backend]
    maps = "maps-nhwc" if given.backend in _CHANNELS_LAST else "maps"
    return dict(zip(modes, (maps, "distances", "boxes"), strict=True))[asked[0]]


def _note_ignored_flags(given: argparse.Namespace, layout: str, with_nms: bool) -> None:
    if given.device not in (None, "cpu"):
        note(f"--device {given.device} does not change the file, so the CPU makes it.")
    if given.pre_topk and layout != "tensorrt7":
        note("--pre-topk does not change this file: only tensorrt7's NMS has such a limit.")
    if not with_nms and any(getattr(given, name) is not None for name in _NMS_DEFAULTS):
        note("The file has no NMS. Its limit and thresholds go into the manifest, for `run`.")
    if given.max_drop is not None:
        note("--max-drop has nothing to limit: the file is FP32, and must match the source.")
