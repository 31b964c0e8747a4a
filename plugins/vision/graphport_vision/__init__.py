"""What plugins need to describe a vision model or a task, and the results of predictors."""

from graphport_onnx import Admission, Selection, Voting, describe_tensors
from graphport_onnx.inputs import InputOptions, SizeOptions
from graphport_vision._classification.description import Classes, Classifier, ClassifierTrace
from graphport_vision._description import (
    Canvas,
    ImageModel,
    MapsModel,
    MapsTrace,
    Preprocess,
    SizeRule,
    Varying,
)
from graphport_vision._detection import (
    RuntimeTextOptions,
    SelectionOptions,
    TextOptions,
    TextsOption,
)
from graphport_vision._detection.description import (
    Decoding,
    Detections,
    Detector,
    DetectorTrace,
    Level,
    MaskDecoding,
    Masks,
    Prompts,
    Proposals,
    Rotation,
    Rows,
)
from graphport_vision._named_task import TaskOptions
from graphport_vision._names import DECODED, DECODED_BOXES, DECODED_SCORES, LOGITS, SCORE_THRESHOLD
from graphport_vision._records import image_task
from graphport_vision._rotated.result import RotatedDetections
from graphport_vision._segmentation.description import Segmentation, Segmenter, SegmenterTrace

__all__ = [
    "DECODED",
    "DECODED_BOXES",
    "DECODED_SCORES",
    "LOGITS",
    "SCORE_THRESHOLD",
    "Admission",
    "Canvas",
    "Classes",
    "Classifier",
    "ClassifierTrace",
    "Decoding",
    "Detections",
    "Detector",
    "DetectorTrace",
    "ImageModel",
    "InputOptions",
    "Level",
    "MapsModel",
    "MapsTrace",
    "MaskDecoding",
    "Masks",
    "Preprocess",
    "Prompts",
    "Proposals",
    "RotatedDetections",
    "Rotation",
    "Rows",
    "RuntimeTextOptions",
    "Segmentation",
    "Segmenter",
    "SegmenterTrace",
    "Selection",
    "SelectionOptions",
    "SizeOptions",
    "SizeRule",
    "TaskOptions",
    "TextOptions",
    "TextsOption",
    "Varying",
    "Voting",
    "describe_tensors",
    "image_task",
]
