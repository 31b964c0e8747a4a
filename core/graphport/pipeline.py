"""The stages of a conversion, for plugins that take part in one. This imports numpy and onnx."""

from graphport._bundle.evidence import (
    CEILING as CEILING,
    FLOOR as FLOOR,
    TOLERANCE as TOLERANCE,
    Expectation as Expectation,
    Expected as Expected,
)
from graphport._pipeline.build import compile_graph as compile_graph, verify as verify
from graphport._pipeline.graph import (
    apply_step as apply_step,
    export as export,
    postprocess as postprocess,
    rewritten as rewritten,
)
from graphport._pipeline.privacy import PrivatePaths as PrivatePaths
from graphport._pipeline.publish import (
    describe_bundle as describe_bundle,
    write_bundle as write_bundle,
)
from graphport._pipeline.resolve import (
    choose_backends as choose_backends,
    choose_loader as choose_loader,
    resolve as resolve,
)
from graphport._verify.checks import Subject as Subject, run_checks as run_checks
from graphport._verify.reference import stored_expectations as stored_expectations
from graphport._verify.scorecard import Scorecard as Scorecard

__all__ = [name for name in dir() if not name.startswith("_")]
