"""A conformance suite for backends. It needs no download, no framework and no other plugin."""

from collections.abc import Mapping
from typing import Any, ClassVar
from unittest import SkipTest

from graphport._api.backends import Backend
from graphport._bundle.manifest import Check
from graphport._discovery import load_plugins
from graphport._options import Request
from graphport._support.messages import brief
from graphport.testing._cases import CASES, run_case

__all__ = ["BackendSuite", "check_backend"]


class BackendSuite:
    """Derive a ``Test...`` class from it, and pytest runs a test for each graph.

    What the backend's capabilities decline, or what cannot run here, is skipped with the reason.
    """

    #: The name of an installed backend, or a record.
    backend: ClassVar[str | Backend]
    #: Its options, as ``graphport.convert`` takes them.
    options: ClassVar[Mapping[str, Any]] = {}

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "graph" in metafunc.fixturenames:
            metafunc.parametrize("graph", list(CASES))

    def test_conformance(self, graph: str) -> None:
        run_case(graph, *_bound(self.backend, self.options))


def check_backend(backend: str | Backend, **options: Any) -> list[Check]:
    """Run the suite on ``backend``, with its ``options``, and give a check for each graph."""
    record, request = _bound(backend, options)
    checks = []
    for case in CASES:
        outcome = {"status": "passed", "detail": "as ONNX's reference implementation computes it"}
        try:
            run_case(case, record, request)
        except SkipTest as reason:
            outcome = {"status": "not run", "detail": str(reason)}
        except Exception as error:
            outcome = {"status": "failed", "detail": brief(error)}
        checks.append(Check.model_validate({"name": case, "backend": record.name, **outcome}))
    return checks


def _bound(backend: str | Backend, options: Mapping[str, Any]) -> tuple[Backend, Request]:
    if isinstance(backend, Backend):
        return backend, Request(options)
    registry = load_plugins()
    return registry.get(Backend, backend), registry.request("convert", options)
