"""The script's command line, as a request for the pipeline."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image, ImageShow

import graphport
from graphport.plugin import (
    Contract,
    Conversion,
    FileLayout,
    GraphportError,
    RequestError,
    ScriptParser,
    Shell,
    UnavailableError,
    find_record,
    note,
)
from graphport_mmconfig import read_config
from graphport_openmmlab._deploy import contracts, sdk
from graphport_openmmlab._deploy.config import parse
from graphport_openmmlab._deploy.request import Translation, backend_options
from graphport_vision.pictures import draw_result, source_result

_LOG_LEVELS = ("CRITICAL", "FATAL", "ERROR", "WARN", "WARNING", "INFO", "DEBUG", "NOTSET")
_IDLE_FLAGS = {
    "calib_dataset_cfg": "nothing is calibrated",
    "quant": "it is for ncnn",
    "quant_image_dir": "it is for ncnn",
    "uri": "it is for SNPE",
    "log_level": "notes are always shown, and --debug adds tracebacks",
    "max_drop": "the file is held to equal the source",
}
#: The pipeline's advice names flags of the main command. These stand for them here.
_COUNTERPARTS = {
    "--opset": "opset_version",
    "--size": "input_shape",
    "--provider": "--device",
    "--config": "MODEL_CFG",
}


def _parser(shell: Shell) -> argparse.ArgumentParser:
    parser = ScriptParser(
        shell, "deploy", "Convert an OpenMMLab model as an mmdeploy config says, and check it."
    )
    add = parser.add_argument
    add("deploy_cfg", type=Path, help="mmdeploy's config, in the 2021 or the 1.x form")
    add("model_cfg", type=Path, help="the model's config")
    add("checkpoint", help="its checkpoint")
    add("img", type=Path, help="an image to verify with; it may also set a static size")
    add("--test-img", type=Path, nargs="+", default=[], help="more; the first is drawn, not img")
    add("--work-dir", type=Path, default=Path(), help="where to write; default: here")
    add("--device", help="where the backend runs, such as cuda:0; for onnxruntime cpu by default")
    add("--dump-info", action="store_true", help="write the JSON files for mmdeploy's SDK")
    add("--show", action="store_true", help="open the two pictures")
    add("--keep-ratio", action="store_true", help="pad images to input_shape, do not stretch them")
    add("--no-verify", action="store_true", help="do not check the file against PyTorch")
    add("--trust-config", action="store_true", help="execute a config that cannot be read as data")
    idle = parser.add_argument_group("accepted, and without effect").add_argument
    idle("--max-drop", type=float)
    idle("--log-level", choices=_LOG_LEVELS, metavar="LEVEL")
    idle("--calib-dataset-cfg")
    idle("--quant", action="store_true", default=None)
    idle("--quant-image-dir")
    idle("--uri")
    return parser


def run(arguments: Sequence[str], shell: Shell) -> None:
    given = _parser(shell).parse_args(arguments)
    for name, reason in _IDLE_FLAGS.items():
        if getattr(given, name) is not None:
            note(f"--{name.replace('_', '-')} changes nothing: {reason}.")
    try:
        bundle = _convert(given)
    except GraphportError as error:
        error.fix = re.sub(r"--[a-z-]+", lambda m: _COUNTERPARTS.get(m[0], m[0]), error.fix)
        if re.search("fixed s(ize|hapes)", error.fix):
            error.fix += "\nA deploy config without dynamic_axes has fixed shapes."
        raise
    shell.report(bundle)


def _convert(given: argparse.Namespace) -> graphport.Bundle:
    config = parse(read_config(given.deploy_cfg, trust=given.trust_config))
    options = backend_options(config, given.device)
    model_config = read_config(given.model_cfg, trust=given.trust_config)
    translation = Translation(config, model_config, given.img, given.keep_ratio)
    images = [*given.test_img, given.img]
    pictures = ["output_pytorch.jpg", f"output_{config.backend}.jpg"]
    _check_files(given, images, [*pictures, *(sdk.FILES if given.dump_info else ())])

    def add_files(bundle: graphport.Bundle, conversion: Conversion) -> None:
        if given.dump_info:
            sources = {"pth": given.checkpoint, "config": str(given.model_cfg)}
            sdk.write_info(bundle, config, model_config, sources)
        results = [source_result(conversion, images[0])]
        try:
            with graphport.load(bundle) as predict:
                results.append(predict(images[0]))
        except UnavailableError as error:
            note(f"{pictures.pop()} is not drawn. {error.cause}")
        for name, result in zip(pictures, results, strict=True):
            draw_result(conversion, images[0], result).save(bundle.file(name), quality=92)

    bundle = graphport.convert(
        given.checkpoint,
        FileLayout(given.work_dir / config.onnx.save_file, add_files),
        contract=replace(
            find_record(Contract, "mmdeploy"),
            attach=partial(contracts.attach, config=config),
            options_for=translation.options_for,
        ),
        loader="openmmlab",
        config=given.model_cfg,
        trust_config=given.trust_config or None,
        images=images,
        verify=not given.no_verify,
        **(translation.options() | options),
    )
    for name in pictures if given.show else ():
        with Image.open(bundle.file(name)) as picture:
            if not ImageShow.show(picture, name):
                note(f"There is no viewer to show {name} with.")
    return bundle


def _check_files(given: argparse.Namespace, images: Sequence[Path], written: Sequence[str]) -> None:
    for image in images:
        if not image.is_file():
            raise RequestError(f"There is no image file {image}.", "Check the path.")
    outputs = {(given.work_dir / name).resolve() for name in written}
    for path in (given.deploy_cfg, given.model_cfg, *images):
        if path.resolve() in outputs:
            raise RequestError(f"An output would replace {path}.", "Choose another --work-dir.")
