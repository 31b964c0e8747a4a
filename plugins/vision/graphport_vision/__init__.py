"""What a loader needs to describe a vision model, and the results that predictors return."""

from graphport_onnx import Admission, Selection, SoftNms, Voting, describe_tensors
from graphport_vision._classification.description import Classifier, ClassifierTrace
from graphport_vision._classification.result import Classes
from graphport_vision._detection.description import (
    Decoding,
    Detector,
    DetectorTrace,
    Level,
    MaskDecoding,
    Prompts,
    Proposals,
    Rotation,
    Rows,
)
from graphport_vision._detection.options import SelectionOptions
from graphport_vision._detection.result import Detections, Masks
from graphport_vision._image_model import Canvas, MapsTrace, Preprocess, SizeRule, Varying
from graphport_vision._names import DECODED_BOXES, DECODED_SCORES
from graphport_vision._prompts.options import TextsOption
from graphport_vision._rotated.result import RotatedDetections
from graphport_vision._segmentation.description import Segmenter, SegmenterTrace
from graphport_vision._segmentation.result import Segmentation

__all__ = [
    "DECODED_BOXES",
    "DECODED_SCORES",
    "Admission",
    "Canvas",
    "Classes",
    "Classifier",
    "ClassifierTrace",
    "Decoding",
    "Detections",
    "Detector",
    "DetectorTrace",
    "Level",
    "MapsTrace",
    "MaskDecoding",
    "Masks",
    "Preprocess",
    "Prompts",
    "Proposals",
    "RotatedDetections",
    "Rotation",
    "Rows",
    "Segmentation",
    "Segmenter",
    "SegmenterTrace",
    "Selection",
    "SelectionOptions",
    "SizeRule",
    "SoftNms",
    "TextsOption",
    "Varying",
    "Voting",
    "describe_tensors",
]
