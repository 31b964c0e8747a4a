"""What a loader needs to describe a vision model, and the results that predictors return."""

from graphport_onnx import Admission, Selection, SoftNms, Voting, describe_tensors
from graphport_vision._classification.description import Classes, Classifier, ClassifierTrace
from graphport_vision._description import Canvas, MapsTrace, Preprocess, SizeRule, Varying
from graphport_vision._detection import SelectionOptions, TextsOption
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
from graphport_vision._names import DECODED_BOXES, DECODED_SCORES
from graphport_vision._rotated.result import RotatedDetections
from graphport_vision._segmentation.description import Segmentation, Segmenter, SegmenterTrace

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
