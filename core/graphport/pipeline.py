"""The stages of a conversion, for plugins that take part in one. This imports numpy and onnx."""

from graphport._bundle.evidence import TOLERANCE, Expectation, Expected
from graphport._pipeline.build import compile_graph, verify
from graphport._pipeline.graph import apply_step, export, postprocess, rewritten
from graphport._pipeline.privacy import PrivatePaths
from graphport._pipeline.publish import describe_bundle
from graphport._pipeline.resolve import choose_backends, choose_loader, resolve
from graphport._verify.checks import Subject, run_checks, verify_bundle

__all__ = [
    "TOLERANCE",
    "Expectation",
    "Expected",
    "PrivatePaths",
    "Subject",
    "apply_step",
    "choose_backends",
    "choose_loader",
    "compile_graph",
    "describe_bundle",
    "export",
    "postprocess",
    "resolve",
    "rewritten",
    "run_checks",
    "verify",
    "verify_bundle",
]
