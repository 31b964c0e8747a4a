"""``onnx2tensorrt``: mmdeploy's command line, as a request for the pipeline."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import graphport
from graphport.plugin import FileLayout, RequestError, ScriptParser, Shell, note
from graphport_mmconfig import read_config
from graphport_tensorrt import _deploy_config

_LOG_LEVELS = {
    "CRITICAL": "error",
    "FATAL": "error",
    "ERROR": "error",
    "WARN": "warning",
    "WARNING": "warning",
    "INFO": "info",
    "DEBUG": "verbose",
    "NOTSET": "verbose",
}
_COUNTERPARTS = {
    "--tensorrt-log": "--log-level",
    "--calibration": "--calib-file",
    "--workspace": "max_workspace_size in DEPLOY_CFG",
    "--profile": "input_shapes in DEPLOY_CFG",
}


def _parser(shell: Shell) -> ScriptParser:
    parser = ScriptParser(
        shell,
        "onnx2tensorrt",
        "Build a TensorRT engine from an ONNX file, as a deploy config says.",
    )
    add = parser.add_argument
    add("deploy_cfg", type=Path, help="mmdeploy's config, in the 1.x form or one of 2021")
    add("onnx_path", type=Path, help="the ONNX file")
    add("output_prefix", help="the engine's path, without .engine")
    add("--device-id", type=int, help="the GPU to build for; default: 0")
    add("--calib-file", type=Path, help="calibration samples, for a config with int8_mode")
    add("--log-level", choices=_LOG_LEVELS, metavar="LEVEL", help="show TensorRT's log")
    add("--max-drop", type=float, help="points of accuracy that FP16 or INT8 may lose; default: 1")
    add("--no-verify", action="store_true", help="do not check the result against the ONNX file")
    add("--tensorrt-plugin", type=Path, action="append", help="a library of plugins to load")
    add("--tensorrt-version", help="rtx, where both that and TensorRT are installed")
    add("--trust-config", action="store_true", help="execute a config that cannot be read as data")
    add("--images", type=Path, help="inputs to verify with, as .npz files")
    parser.add_verdict_flags()
    return parser


def run(arguments: Sequence[str], shell: Shell) -> None:
    parser = _parser(shell)
    with parser.adapt_advice(_COUNTERPARTS):
        _run(parser.parse_args(arguments), shell)


def _run(given: argparse.Namespace, shell: Shell) -> None:
    config = read_config(given.deploy_cfg, trust=given.trust_config)
    sections = {key: config[key] for key in _deploy_config.SECTIONS if key in config}
    options = _deploy_config.read_config(sections, None, _input_names(config))
    if options["precision"] == "int8":
        options["calibration"] = given.calib_file or options.get("calibration")
        if options["calibration"] is None:
            raise RequestError(
                "The config has int8_mode, which needs calibration samples.",
                "Give --calib-file FILE. The `dataset` command writes one.",
            )
    elif given.calib_file:
        note("--calib-file changes nothing: the config has no int8_mode.")
    if options["precision"] != "fp32":
        options["max_drop"] = given.max_drop
    elif given.max_drop is not None:
        note("--max-drop has nothing to limit: the engine is FP32, and must match the file.")

    if options["precision"] == "fp32":  # which stands for the file's own
        del options["precision"]

    engine = Path(f"{given.output_prefix}.engine")
    for path in filter(None, (given.deploy_cfg, options.get("calibration"))):
        if path.resolve() == engine.resolve():
            raise RequestError(f"The engine would replace {path}.", "Choose another prefix.")
    bundle = graphport.convert(
        given.onnx_path,
        FileLayout(engine, compiled=True),
        **options | {"device_id": given.device_id},
        loader="onnx",
        backend="tensorrt",
        simplify=False,
        images=given.images,
        accept_assumptions=given.accept_assumptions or None,
        replace=given.replace or None,
        verify=not given.no_verify,
        tensorrt_plugin=given.tensorrt_plugin,
        tensorrt_version=given.tensorrt_version,
        tensorrt_log=_LOG_LEVELS.get(given.log_level),
    )
    shell.report(bundle)


def _input_names(config: Mapping[str, Any]) -> Sequence[str]:
    section = config.get("onnx_config")
    names = section.get("input_names") if isinstance(section, Mapping) else None
    return [str(name) for name in names] if isinstance(names, list | tuple) else ["input"]
