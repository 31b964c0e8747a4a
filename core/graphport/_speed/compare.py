"""What a candidate has lost against the plain FP32 bundle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from graphport._budget.judge import Judge
from graphport._bundle.manifest import Measurement
from graphport._errors import RequestError
from graphport._predictor import open_bundle
from graphport._progress import stage
from graphport._registry import Registry
from graphport._session import Session
from graphport.plugin._options import Request
from graphport.plugin._precision import BudgetOptions
from graphport.plugin._records import Artifact


def compare(
    plain: Path, candidate: Path, files: Sequence[Path], given: Mapping[str, Any]
) -> Measurement:
    """Each side prepares the inputs its own way, so the cost of another form counts too."""
    registry, request = Registry(), Request(given)
    with stage("budget", "fp32"):
        before = open_bundle(registry, plain, "load", {})
        manifest, backend = before.bundle.manifest, before.backends[0][0]
        assert before.task.meter
        assert manifest.network
        meter = before.task.meter(before.adapter, request)
        network = Artifact(before.bundle.file(manifest.network), plain, axes=manifest.axes)
        with closing(backend.open(network, Request())) as runner:
            judge = Judge(meter, before.adapter, files, Session(runner, manifest, None), False)
        if not judge.can_show(request.read(BudgetOptions).max_drop):
            raise RequestError(
                f"The FP32 model's {meter.metric} on these inputs is {judge.before:.1f}, "
                "so they cannot show a loss."
            )
    after = open_bundle(registry, candidate, "load", {})
    backend, request = after.backends[0]
    with stage("budget", backend.name), closing(after.start(backend, request)) as runner:
        session = after.session(runner)
        return judge.measure(session, backend.name, adapter=after.adapter)
