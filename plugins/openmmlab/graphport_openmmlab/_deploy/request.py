"""From a deploy config to the options of a conversion."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphport.plugin import Backend, Model, Reducer, Request, RequestError, find_record, note
from graphport_openmmlab._deploy.config import DeployConfig
from graphport_openmmlab._pipeline.steps import kind_of, pipeline_of
from graphport_vision import Detector, SizeRule
from graphport_vision.pictures import input_size

LOG_LEVELS = ("CRITICAL", "FATAL", "ERROR", "WARN", "WARNING", "INFO", "DEBUG", "NOTSET")
VACC_SAMPLES = "calib_data.h5"
#: A key of post_processing, the option that it sets, and the key of test_cfg that outranks it.
_THRESHOLDS = (
    ("score_threshold", "score_threshold", ("score_thr",)),
    ("iou_threshold", "iou_threshold", ("nms", "iou_threshold")),
    ("keep_top_k", "max_detections", ("max_per_img",)),
)
#: Its files have one input, and look at an image once.
_AS_IN_MMDEPLOY: dict[str, dict[str, Any]] = {
    "detection": {"mask_padding": False},
    "panoptic-segmentation": {"mask_padding": False},
    "text-recognition": {"mask_padding": False},
    "pose": {"cfg_options": "model.test_cfg.flip_test=False"},
}
#: mmdeploy's own configs have these limits for the sake of its graphs, so they ask for nothing.
_STOCK_LIMITS = {"pre_top_k": (5000, 3000, 2000, 0, -1), "max_output_boxes_per_class": (200, 2000)}


def look_up(values: Any, *keys: str) -> Any:
    """A value in nested dicts, or None."""
    for key in keys:
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def resizes_in_ratio(model_config: Mapping[str, Any]) -> bool:
    """Whether ``--stretch`` applies: mmdeploy, at a fixed shape, stretches what the model pads.

    It turns ``keep_ratio`` off in ``Resize``, and leaves mmyolo's letterbox and crops alone.
    """
    pipeline = pipeline_of(model_config)
    listed = pipeline if isinstance(pipeline, list | tuple) else ()
    steps = {kind_of(step): step for step in listed if isinstance(step, Mapping)}
    return bool(look_up(steps, "Resize", "keep_ratio")) and "CenterCrop" not in steps


def add_resizing_flags(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group().add_argument
    choice(
        "--stretch",
        action="store_true",
        default=None,
        help="stretch images to a fixed shape, as mmdeploy does",
    )
    choice(
        "--keep-ratio",
        action="store_false",
        dest="stretch",
        default=None,
        help="pad them where the model does; this is the default",
    )


def backend_options(
    config: DeployConfig, device: str | None, quant: bool = False
) -> dict[str, Any]:
    backend = find_record(Backend, config.backend)
    assert backend.read_config  # or the config would have been refused
    options = {"backend": backend.name, **backend.read_config(config.backend_sections, device)}
    options |= {"precision": "int8"} if quant else {}
    usual = backend.capabilities_for(Request())
    precision, offered = options.get("precision", "fp32"), usual.precisions
    if precision not in offered:
        raise RequestError(
            f"The deploy config's precision is {precision}, "
            f"which the {backend.name} backend does not offer.",
            f"Use a config for {' or '.join(sorted(offered))}.",
        )
    if config.task == "detection" and not (usual.postprocessing or config.cut):
        raise RequestError(
            f"The {backend.name} backend takes no NMS, and the deploy config does not cut it off.",
            f"For YOLOv3 add the stock partition_config. For any detector, the main command "
            f"with --backend {backend.name} gives the network's maps.",
        )
    if precision != "fp32" and not usual.makes(precision):
        needed = find_record(Reducer, precision).min_opset
        if config.onnx.opset_version < needed:
            options["opset"] = needed
    if config.calibration_file:  # as in mmdeploy, a set that is made outranks a stored one
        options.pop("calibration", None)
    return options


@dataclass(frozen=True)
class Translation:
    """Turns a deploy config and the script's flags into the options of a conversion."""

    config: DeployConfig
    model_config: Mapping[str, Any]
    #: The image that sets a fixed size, where neither the config nor the model does.
    image: Path
    #: None: neither --stretch nor --keep-ratio was given.
    stretch: bool | None = None
    #: The pre-processing must be one that mmdeploy's SDK can do.
    for_sdk: bool = False

    def options(self) -> dict[str, Any]:
        """What is known before the model is loaded."""
        onnx = self.config.onnx
        return (
            {
                "opset": onnx.opset_version,
                "simplify": None if onnx.optimize else False,
                "batch": "dynamic" if 0 in self.config.axes[self.config.input] else 1,
                "size": self._fixed_size,
                "stretch": self._stretches or None,
                "letterbox": self._centres or None,
            }
            | _AS_IN_MMDEPLOY.get(self.config.task, {})
            | _confidence(self.config, self.model_config)
        )

    def options_for(self, model: Model) -> dict[str, Any]:
        """The rest. Notes are made here, inside the conversion, so that the manifest has them."""
        if model.task != self.config.task:
            raise RequestError(
                f"The deploy config is for {self.config.task}, and the model for {model.task}.",
                f"Give a deploy config for {model.task}.",
            )
        self._note_resizing()
        options: dict[str, Any] = {"size": self._size(model)}
        if "decoding" in model.description:
            detector = Detector.within(model.description)
            options |= self._thresholds(detector) | self._mask_size(detector)
        elif "post_processing" in self.config.codebase.model_fields_set:
            note(
                "post_processing changes nothing: this model's file has no score threshold or NMS."
            )
        if model.task in ("pose", "super-resolution"):
            finished = model.task == "pose" and self.config.codebase.export_postprocess
            options["outputs"] = "final" if finished else "raw"
        if model.task == "pose" and look_up(self.model_config, "model", "test_cfg", "flip_test"):
            note("The config's flip test is left out, as mmdeploy leaves it out.")
        if self.config.cut:
            options["outputs"] = "raw" if model.task == "detection" else "decoded"
            note(f"Only the partition is written, and no {self.config.onnx.save_file}.")
        elif model.task == "segmentation" and not self.config.codebase.with_argmax:
            if model.description["threshold"]:
                note("A head with one channel gives a mask whatever with_argmax says.")
            else:
                options["outputs"] = "decoded"
        return options

    @property
    def _dynamic(self) -> bool:
        return 3 in self.config.axes[self.config.input]

    @property
    def _fixed_size(self) -> tuple[int, int] | None:
        shape = self.config.onnx.input_shape
        return (shape[1], shape[0]) if shape and not self._dynamic else None

    @property
    def _pads_to_shape(self) -> bool:
        resizable = bool(self._fixed_size) and self.config.task != "classification"
        return resizable and resizes_in_ratio(self.model_config)

    @property
    def _stretches(self) -> bool:
        # The SDK does not cut the padding off a segmenter's mask.
        must = self.for_sdk and self.config.task == "segmentation"
        return self._pads_to_shape and (must if self.stretch is None else self.stretch)

    @property
    def _centres(self) -> bool:
        """The SDK's Resize goes by the longer and shorter side, so only its letterbox will do."""
        oblong = len(set(self._fixed_size or ())) == 2
        boxes = self.for_sdk and self.config.task == "detection" and len(self.config.outputs) == 2
        return boxes and oblong and self._pads_to_shape and not self._stretches

    def _note_resizing(self) -> None:
        if self.stretch and not self._stretches:
            note("--stretch changes nothing: this config keeps the model's own resizing.")
        elif self._stretches and not self.stretch:
            note("Images are stretched to input_shape: mmdeploy's SDK cannot crop a padded mask.")
        elif self._centres:
            note("Images are padded on both sides: mmdeploy's SDK has no other way to fit them.")
        elif self._pads_to_shape and self.stretch is None and not self.for_sdk:
            note(
                "Images keep their ratio and are padded to input_shape, as the model was trained. "
                "For a client that stretches them, as mmdeploy's do, give --stretch."
            )

    def _size(self, model: Model) -> str | tuple[int, int] | None:
        if not self._dynamic:
            return self._fixed_size or input_size(model, self.image)
        rule = SizeRule.model_validate(model.description["size_rule"])
        if rule.fixed or rule.one_size:
            height, width = input_size(model, self.image)
            note(
                f"This model takes {height}x{width} only, so the file's height and width are "
                "fixed, though dynamic_axes names them."
            )
            return height, width
        if self.config.onnx.input_shape:
            note("input_shape does not limit the file: dynamic_axes names its height and width.")
        return None if rule.height else "dynamic"

    def _mask_size(self, detector: Detector) -> dict[str, Any]:
        """mmdeploy has only the masks that span their boxes in another size than the input's."""
        masks, asked = detector.decoding.masks, self.config.codebase.post_processing
        if asked.export_postprocess_mask and not (masks and masks.kind != "box"):
            raise RequestError(
                "export_postprocess_mask is not supported for this model, which has "
                + ("a small mask for each box." if masks else "no masks."),
                "Set it to False.",
            )
        return {"full_size_masks": True} if masks and masks.kind != "box" else {}

    def _thresholds(self, detector: Detector) -> dict[str, Any]:
        given = self.config.codebase.post_processing.model_dump(
            exclude_unset=True, exclude_none=True
        )
        test_cfg = look_up(self.model_config, "model", "test_cfg")
        test_cfg = look_up(test_cfg, "rcnn") or test_cfg
        options: dict[str, Any] = {}
        ignored = []
        for key, option, outranking in _THRESHOLDS:
            # A network that makes its own rows has its own NMS too, or needs none.
            applies = key == "keep_top_k" or not detector.decoding.rows
            if key in given and applies and look_up(test_cfg, *outranking) is None:
                options[option] = given[key]
            elif key in given and given[key] != getattr(detector.selection, option):
                ignored.append(key)
        if ignored:
            note(
                "Boxes are selected as the model's test_cfg says, in place of "
                f"post_processing's {', '.join(ignored)}."
            )
        return options | self._limits(given, options.get("max_detections"), detector)

    def _limits(
        self, given: Mapping[str, Any], most: int | None, detector: Detector
    ) -> dict[str, Any]:
        """The options for the limits of post_processing that are not the stock ones."""
        if self.config.cut or detector.decoding.rows:
            return {}
        edited = {
            k: given[k] for k, stock in _STOCK_LIMITS.items() if given.get(k, 0) not in (0, *stock)
        }
        options = {"max_candidates": edited["pre_top_k"]} if "pre_top_k" in edited else {}
        each = edited.get("max_output_boxes_per_class")
        if each and each < (most or detector.selection.max_detections):
            # mmdeploy's TensorRT graph holds all classes together to this limit.
            options["max_detections" if self.config.backend == "tensorrt" else "max_per_class"] = (
                each
            )
        return options


def _confidence(config: DeployConfig, model_config: Mapping[str, Any]) -> dict[str, Any]:
    """``confidence_threshold`` is YOLOv3's ``conf_thr``, where the model's config has none."""
    asked = config.codebase.post_processing.confidence_threshold
    model = look_up(model_config, "model")
    is_yolov3 = str(look_up(model, "bbox_head", "type")).endswith("YOLOV3Head")
    if asked is None or not is_yolov3 or look_up(model, "test_cfg", "conf_thr") is not None:
        return {}
    return {"cfg_options": f"model.test_cfg.conf_thr={asked}"}
