"""``scrfd2onnx``: the upstream script's command line, as a request for the pipeline."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import graphport
from graphport.plugin import FileLayout, RequestError, ScriptParser, Shell, note

_COUNTERPARTS = {"--config": "CONFIG", "--size": "--shape", "--opset": "--opset-version"}


def _parser(shell: Shell) -> ScriptParser:
    parser = ScriptParser(
        shell, "scrfd2onnx", "Write an SCRFD checkpoint as an ONNX file for insightface."
    )
    add = parser.add_argument
    add("config", type=Path, help="the model's config file")
    add("checkpoint", type=Path, help="its checkpoint")
    add("--output-file", help="default: onnx/<config>.onnx, with _shape<H>x<W> for a fixed shape")
    add(
        "--shape",
        type=int,
        nargs="+",
        default=[-1, -1],
        help="H W, or one side; default: -1 -1, dynamic",
    )
    add("--opset-version", type=int, default=11, help="default: 11")
    add(
        "--rank2",
        action="store_true",
        help="leave the batch axis out of the outputs, as insightface before 1.0 needs; the "
        "batch is then 1",
    )
    add("--show", action="store_true", help="print the ONNX graph")
    add("--input-img", type=Path, help="an image to verify with, beside the shipped photos")
    add("--test-img", type=Path, help="another image to verify with")
    verify = parser.add_mutually_exclusive_group().add_argument
    verify("--verify", action="store_true", help="check the file against PyTorch (the default)")
    verify("--no-verify", action="store_true", help="do not check the file against PyTorch")
    add("--trust-config", action="store_true", help="execute a config that cannot be read as data")
    parser.add_verdict_flags()
    add(
        "--ignore-embedded-config",
        action="store_true",
        help="use CONFIG even if the config in the checkpoint differs",
    )
    add("--images", type=Path, help="a folder of further images to verify with")
    add("--mean", type=float, nargs="+", help="has no effect: the file uses insightface's mean")
    add("--std", type=float, nargs="+", help="has no effect: the file uses insightface's std")
    add("--dataset", help="has no effect: the file holds no class names")
    add("--max-drop", type=float, help="has no effect: the file is FP32, and must match the source")
    return parser


def run(arguments: Sequence[str], shell: Shell) -> None:
    parser = _parser(shell)
    with parser.adapt_advice(_COUNTERPARTS):
        _run(parser.parse_args(arguments), shell)


def _run(given: argparse.Namespace, shell: Shell) -> None:
    if len(given.shape) > 2:
        raise RequestError("--shape takes one or two numbers.", "Give the height and the width.")
    for flag, values in (("--mean", given.mean), ("--std", given.std)):
        if values and len(values) != 3:
            raise RequestError(f"{flag} takes three numbers.", "Give one for each colour.")
    _note_ignored_flags(given)

    height, width = given.shape[0], given.shape[-1]
    dynamic = min(height, width) <= 0
    name = f"{given.config.stem}{'' if dynamic else f'_shape{height}x{width}'}.onnx"
    bundle = graphport.convert(
        given.checkpoint,
        FileLayout(Path(given.output_file) if given.output_file else Path("onnx", name)),
        contract="scrfd-rank2" if given.rank2 else "scrfd",
        loader="scrfd",
        config=given.config,
        trust_config=given.trust_config or None,
        size="dynamic" if dynamic else (height, width),
        batch="dynamic" if dynamic and not given.rank2 else 1,
        opset=given.opset_version,
        outputs="raw",
        images=[path for path in (given.input_img, given.test_img, given.images) if path] or None,
        verify=not given.no_verify,
        insightface_input=True,
        ignore_embedded_config=given.ignore_embedded_config or None,
        accept_assumptions=given.accept_assumptions or None,
        replace=given.replace or None,
    )
    if given.show:
        shell.print(_graph_text(bundle.model))
    shell.report(bundle)


def _note_ignored_flags(given: Any) -> None:
    if given.mean or given.std:
        note("--mean and --std do not change the file. It takes images as insightface feeds them.")
    if given.dataset:
        note("--dataset does not change the file.")
    if given.max_drop is not None:
        note("--max-drop has nothing to limit: the file is FP32, and must match the source.")


def _graph_text(path: Path) -> str:
    import onnx

    graph = onnx.load(path).graph
    for tensor in graph.initializer:  # the weights' shapes are enough
        tensor.CopyFrom(
            onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        )
    return str(onnx.printer.to_text(graph))
