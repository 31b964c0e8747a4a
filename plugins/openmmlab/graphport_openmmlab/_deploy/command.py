"""The script's command line, as a request for the pipeline."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageShow

import graphport
from graphport.plugin import (
    Contract,
    Conversion,
    FileLayout,
    GraphportError,
    Model,
    RequestError,
    ScriptParser,
    Shell,
    UnavailableError,
    find_record,
    note,
    shell_line,
)
from graphport_mmconfig import read_config, with_registered_names
from graphport_openmmlab._deploy import contracts, reduction, sdk
from graphport_openmmlab._deploy.config import parse
from graphport_openmmlab._deploy.request import (
    LOG_LEVELS,
    Translation,
    add_resizing_flags,
    backend_options,
)
from graphport_quantize.samples import store_samples
from graphport_vision.pictures import draw_result, source_result

_IGNORED_FLAGS = {
    "uri": "it is for SNPE",
    "log_level": "notes are always shown, and --debug adds tracebacks",
}
#: The pipeline's advice names flags of the main command. These stand for them here.
_COUNTERPARTS = {
    "--opset": "opset_version",
    "--size": "input_shape",
    "--provider": "--device",
    "--openvino-device": "--device",
    "--openvino-input-shape": "opt_shapes",
    "--config": "MODEL_CFG",
    "--dataset-config": "--calib-dataset-cfg",
    "--count": "calib_num",
    "--max-candidates": "pre_top_k",
    "--max-per-class": "max_output_boxes_per_class",
    "--max-detections": "keep_top_k",
}


def _parser(shell: Shell) -> ScriptParser:
    parser = ScriptParser(
        shell, "deploy", "Convert an OpenMMLab model as an mmdeploy config says, and check it."
    )
    add = parser.add_argument
    add("deploy_cfg", type=Path, help="mmdeploy's config, in the 2021 or the 1.x form")
    add("model_cfg", type=Path, help="the model's config")
    add("checkpoint", help="its checkpoint")
    add("img", type=Path, help="an image to verify with; it may also set a static size")
    add(
        "--test-img",
        type=Path,
        nargs="+",
        default=[],
        help="more images to verify with; the first is drawn in place of img",
    )
    add(
        "--work-dir",
        type=Path,
        default=Path(),
        help="the output folder; default: the current folder",
    )
    add("--device", help="where the backend runs, such as cuda:0; for onnxruntime cpu by default")
    add("--dump-info", action="store_true", help="write the JSON files for mmdeploy's SDK")
    add("--show", action="store_true", help="open the two pictures")
    add_resizing_flags(parser)
    add("--no-verify", action="store_true", help="do not check the file against PyTorch")
    add("--trust-config", action="store_true", help="execute a config that cannot be read as data")
    add("--prepare-only", action="store_true", help="write what the compiler needs, do not run it")
    add(
        "--tensorrt-version",
        metavar="X.Y",
        help="the TensorRT version of the target machine, for --prepare-only",
    )
    add(
        "--images",
        type=Path,
        help="images to verify and calibrate with, in place of a val_dataloader",
    )
    add(
        "--ignore-embedded-config",
        action="store_true",
        help="use MODEL_CFG even if the config in the checkpoint differs",
    )
    add("--quant", action="store_true", help="for ncnn: write an INT8 model, as NAME_int8")
    add("--quant-image-dir", type=Path, help="with --quant, the same as --images")
    parser.add_verdict_flags()
    reduced = parser.add_argument_group("for an FP16 or INT8 config").add_argument
    reduced("--calib-dataset-cfg", type=Path, help="a config with another val_dataloader")
    reduced("--annotations", type=Path, help="the images' labels, to measure the loss of accuracy")
    reduced("--max-drop", type=float, help="points of the metric that may be lost; default: 1")
    ignored = parser.add_argument_group("accepted, and without effect").add_argument
    ignored("--log-level", choices=LOG_LEVELS, metavar="LEVEL")
    ignored("--uri")
    return parser


def run(arguments: Sequence[str], shell: Shell) -> None:
    parser = _parser(shell)
    given = parser.parse_args(arguments)
    if given.quant:
        given.images = given.images or given.quant_image_dir
    elif given.quant_image_dir:
        note("--quant-image-dir changes nothing: it is for --quant, and --images is for all else.")
    for name, reason in _IGNORED_FLAGS.items():
        if getattr(given, name) is not None:
            note(f"--{name.replace('_', '-')} changes nothing: {reason}.")
    with parser.adapt_advice(_COUNTERPARTS):
        try:
            bundle = _convert(given)
        except GraphportError as error:
            for flag in ("--dataset-config", "--max-candidates", "--max-per-class"):
                error.cause = error.cause.replace(flag, _COUNTERPARTS[flag])
            error.fix = error.fix.replace(", or --calibration with stored samples", "")
            error.fix = re.sub("fixed s(ize|hapes)", r"\g<0> (no dynamic_axes)", error.fix)
            raise
    shell.report(bundle)


def _convert(given: argparse.Namespace) -> graphport.Bundle:
    plain = shell_line(["convert", given.checkpoint, "--config", str(given.model_cfg)])
    config = parse(read_config(given.deploy_cfg, trust=given.trust_config), plain)
    if given.quant and config.backend != "ncnn":
        raise RequestError(
            "--quant cannot be honoured: it is for ncnn, and would leave this model unquantized.",
            "Use a deploy config for INT8, or leave --quant out.",
        )
    model_file = given.work_dir / config.file
    model_file = model_file.with_stem(f"{model_file.stem}_int8") if given.quant else model_file
    if given.dump_info:
        sdk.require_reader(config)
    options = backend_options(config, given.device, given.quant)
    model_config = with_registered_names(read_config(given.model_cfg, trust=given.trust_config))
    translation = Translation(config, model_config, given.img, given.stretch, given.dump_info)
    images = [*given.test_img, given.img]
    pictures = ["output_pytorch.jpg", f"output_{config.backend}.jpg"]
    _check_files(given, images, [*pictures, *(sdk.FILES if given.dump_info else ())])
    options |= reduction.options(given, options, images)
    samples = reduction.samples_file(config, options)
    earlier_samples = _prepared_samples(model_file)

    def options_for(model: Model) -> dict[str, Any]:
        if "opset" in options:
            note(f"{options['precision']} needs opset {options['opset']}, so the file has that.")
        return translation.options_for(model)

    def add_files(bundle: graphport.Bundle, conversion: Conversion) -> None:
        if given.dump_info:
            sources = {"pth": Path(given.checkpoint).name, "config": given.model_cfg.name}
            sdk.write_info(bundle, config, model_config, sources)
        if samples:
            store_samples(bundle, conversion, samples.format, samples.name)
        try:
            results = [source_result(conversion, images[0])]
        except RequestError as error:  # as for an image that is too large for an upscaler
            note(f"No picture is drawn. {error.cause}")
            pictures.clear()
            return
        try:
            with graphport.load(bundle) as predict:
                results.append(predict(images[0]))
        except UnavailableError as error:
            note(f"{pictures.pop()} is not drawn. {error.cause}")
        for name, result in zip(pictures, results, strict=True):
            draw_result(conversion, images[0], result).save(bundle.file(name), quality=92)

    bundle = graphport.convert(
        given.checkpoint,
        FileLayout(model_file, add_files),
        contract=replace(
            find_record(Contract, "mmdeploy"),
            attach=partial(contracts.attach, config=config),
            options_for=options_for,
        ),
        loader="openmmlab",
        config=given.model_cfg,
        trust_config=given.trust_config or None,
        prepare_only=given.prepare_only or None,
        tensorrt_version=given.tensorrt_version,
        verify=not given.no_verify,
        ignore_embedded_config=given.ignore_embedded_config or None,
        accept_assumptions=given.accept_assumptions or None,
        replace=given.replace or None,
        **(translation.options() | options),
    )
    if private := [*pictures, *([samples.name] if samples else [])]:
        note(f"These show your own images, so keep them private: {', '.join(private)}.")
    for stale in earlier_samples - _prepared_samples(bundle.model):
        stale.unlink(missing_ok=True)
    for name in pictures if given.show else ():
        with Image.open(bundle.file(name)) as picture:
            if not ImageShow.show(picture, name):
                note(f"There is no viewer to show {name} with.")
    return bundle


def _prepared_samples(model: Path) -> set[Path]:
    """A compiler reads its whole folder of samples, so none may remain of an earlier run."""
    try:
        bundle = graphport.Bundle(model)
    except GraphportError:
        return set()
    return {bundle.file(name) for name in bundle.manifest.files if name.endswith(".npz")}


def _check_files(given: argparse.Namespace, images: Sequence[Path], written: Sequence[str]) -> None:
    for image in images:
        if not image.is_file():
            raise RequestError(f"There is no image file {image}.", "Check the path.")
    outputs = {(given.work_dir / name).resolve() for name in written}
    for path in (given.deploy_cfg, given.model_cfg, *images):
        if path.resolve() in outputs:
            raise RequestError(f"An output would replace {path}.", "Choose another --work-dir.")
