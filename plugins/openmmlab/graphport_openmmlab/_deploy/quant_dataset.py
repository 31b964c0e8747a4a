"""mmdeploy's ``onnx2vacc_quant_dataset.py``: the validation set as ``calib_data.h5``."""

from __future__ import annotations

import argparse
import ast
from collections.abc import Sequence
from pathlib import Path

import graphport
from graphport.plugin import RequestError, ScriptParser, Shell, note
from graphport_mmconfig import read_config, with_registered_names
from graphport_openmmlab._deploy.config import parse
from graphport_openmmlab._deploy.request import (
    LOG_LEVELS,
    VACC_SAMPLES,
    add_resizing_flags,
    resizes_in_ratio,
)

_LONGEST_SHAPES = 2000
_COUNTERPARTS = {"--config": "--model-cfg", "--size": "--shape-dict"}


def _parser(shell: Shell) -> ScriptParser:
    parser = ScriptParser(
        shell, "onnx2vacc-quant-dataset", "Write a model's validation set as VACC's calib_data.h5."
    )
    add = parser.add_argument
    add("--deploy-cfg", type=Path, help="mmdeploy's config; it is only checked")
    add("--model-cfg", type=Path, required=True, help="the model's config")
    add("--shape-dict", required=True, help="the input's shape: \"{'input': [1, 3, 224, 224]}\"")
    add("--checkpoint-path", required=True, help="the model's checkpoint")
    add(
        "--work-dir",
        type=Path,
        default=Path(),
        help="the output folder; default: the current folder",
    )
    add("--images", type=Path, help="a folder, list or COCO file, in place of the validation set")
    add_resizing_flags(parser)
    add("--trust-config", action="store_true", help="execute a config that cannot be read as data")
    add(
        "--ignore-embedded-config",
        action="store_true",
        help="use --model-cfg even if the config in the checkpoint differs",
    )
    ignored = parser.add_argument_group("accepted, and without effect").add_argument
    ignored("--log-level", choices=LOG_LEVELS, metavar="LEVEL")
    ignored("--no-verify", action="store_true", default=None)
    ignored("--max-drop", type=float)
    return parser


def run(arguments: Sequence[str], shell: Shell) -> None:
    parser = _parser(shell)
    with parser.adapt_advice(_COUNTERPARTS):
        _run(parser.parse_args(arguments), shell)


def _run(given: argparse.Namespace, shell: Shell) -> None:
    for name in ("log_level", "no_verify", "max_drop"):
        if getattr(given, name) is not None:
            note(f"--{name.replace('_', '-')} changes nothing here.")
    size = _size(given.shape_dict)
    if given.deploy_cfg:
        parse(read_config(given.deploy_cfg, trust=given.trust_config))
    model_config = with_registered_names(read_config(given.model_cfg, trust=given.trust_config))
    in_ratio = resizes_in_ratio(model_config)
    if in_ratio and given.stretch is None:
        note(
            "Images keep their ratio and are padded to the shape, as `deploy` has them. "
            "For a client that stretches them, give --stretch."
        )
    elif given.stretch and not in_ratio:
        note("--stretch changes nothing: this model keeps its own resizing.")
    written = graphport.write_dataset(
        given.checkpoint_path,
        given.work_dir / VACC_SAMPLES,
        format="vacc-h5",
        loader="openmmlab",
        config=given.model_cfg,
        trust_config=given.trust_config or None,
        stretch=(in_ratio and given.stretch) or None,
        ignore_embedded_config=given.ignore_embedded_config or None,
        size=size,
        images=given.images,
    )
    if shell.as_json:
        shell.json(written.to_json())
    else:
        shell.print(str(written))


def _size(text: str) -> tuple[int, int]:
    """Height and width from ``{'input': [...]}`` or ``dict(input=[...])``. Nothing is evaluated."""
    try:
        match ast.parse(text.strip()[:_LONGEST_SHAPES], mode="eval").body:
            case ast.Dict(keys=[ast.Constant(value=str())], values=[node]):
                shape = ast.literal_eval(node)
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=[ast.keyword(value=node)]):
                shape = ast.literal_eval(node)
            case _:
                shape = None
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        shape = None
    match shape:
        case [int(batch), 1 | 3, int(height), int(width)] if min(batch, height, width) > 0:
            return height, width
    raise RequestError(
        f"--shape-dict cannot be {text[:200]!r}.",
        "Give one input with its batch, channels, height and width, in plain numbers: "
        "\"{'input': [1, 3, 224, 224]}\".",
    )
