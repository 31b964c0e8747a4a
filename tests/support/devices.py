"""The backends for phones and boards, each with the marks that its tests need."""

import os
from importlib.util import find_spec

import pytest

_THERE = {
    "executorch": find_spec("executorch"),
    "coreml": find_spec("coremltools"),
    "qnn": find_spec("onnxruntime_qnn"),
    "rknn": os.environ.get("GRAPHPORT_RKNN_PYTHON"),
}


def needs(backend):
    return pytest.mark.skipif(not _THERE.get(backend, True), reason=f"no converter for {backend}")


def cases(*backends, long=()):
    """The ``long`` ones are left out of the usual run."""
    slow = [pytest.param(name, marks=[needs(name), pytest.mark.long]) for name in long]
    return [*(pytest.param(name, marks=needs(name)) for name in backends), *slow]
