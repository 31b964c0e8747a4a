"""The suite's two forms: a class for pytest, and a function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar
from unittest import SkipTest

from graphport._errors import brief
from graphport._registry import Registry
from graphport._requests import make_request
from graphport.plugin._data import Check
from graphport.plugin._options import Request
from graphport.plugin._records import Backend
from graphport.testing._cases import CASES, GraphCase
from graphport.testing._trial import run_case


def _bound(backend: str | Backend, options: Mapping[str, Any]) -> tuple[Backend, Request]:
    if isinstance(backend, Backend):
        return backend, Request(options)
    registry = Registry()
    return registry.get(Backend, backend), make_request(registry, "convert", options)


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
            metafunc.parametrize("graph", CASES, ids=[case.name for case in CASES])

    def test_conformance(self, graph: GraphCase) -> None:
        backend, request = _bound(self.backend, self.options)
        run_case(backend, graph, request)


def check_backend(backend: str | Backend, **options: Any) -> list[Check]:
    """The same suite with no pytest: a check for each graph."""
    record, request = _bound(backend, options)
    checks = []
    for case in CASES:
        outcome = {"status": "passed", "detail": "as worked out in numpy"}
        try:
            run_case(record, case, request)
        except SkipTest as reason:
            outcome = {"status": "not run", "detail": str(reason)}
        except Exception as error:
            outcome = {"status": "failed", "detail": brief(error)}
        checks.append(Check.model_validate({"name": case.name, "backend": record.name, **outcome}))
    return checks
