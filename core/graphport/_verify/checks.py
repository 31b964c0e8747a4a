"""Putting the cases through each backend, and comparing what comes out."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphport._api.adapter import Adapter, Observation
from graphport._api.backends import Runner, Target
from graphport._api.records import Contract
from graphport._api.stages import Failure, Verification
from graphport._bundle.evidence import Expectation
from graphport._bundle.manifest import Check, Interface, Tensors
from graphport._predictor import Session, shapes_of
from graphport._support.atomic import scratch_folder
from graphport._support.memory import release_memory
from graphport._support.messages import GraphportError, UnavailableError, brief, stage
from graphport._verify.probe import write_probe

_NEIGHBOURS, _EXAMPLES, _SHAPES = 5, 4, 8
#: Batches are tried up to this many input values, which a laptop's memory holds.
_MOST_VALUES = 2**23


@dataclass(frozen=True)
class Subject:
    """What is to be verified."""

    interface: Interface
    adapter: Adapter
    contract: Contract | None
    model: Path
    targets: Sequence[Target]
    #: Makes the comparator for a backend, given its name. It has the members of ``Scorecard``.
    comparator: Callable[[str], Any]


def run_checks(subject: Subject, expectations: Iterable[Expectation]) -> Verification:
    """Put each of the ``expectations`` through every backend of ``subject`` that can run here."""
    checks, cases, trials = [], [], {}
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        probe = subject.targets and write_probe(
            subject.model, subject.adapter, subject.contract, folder
        )
        for target in subject.targets:
            with stage("verify", name := target.backend.name, slow=True):
                if (availability := target.backend.availability(target.request)).can_run:
                    trials[name] = _Trial(subject, target, probe or None, stack)
                else:
                    checks.append(not_run(name, availability.detail))
                if availability.can_run and availability.file_not_run:
                    checks.append(not_run(name, availability.file_not_run, "saved file"))
        for expected in expectations:
            use = expected.use
            for name, trial in trials.items():
                with stage("verify", name, slow=True):
                    expected = trial.add(expected)
            if use != "once":
                cases.append(replace(expected.thinned(), use=use))
            del expected  # before the source runs on the next
        for name, trial in trials.items():
            with stage("verify", name, slow=True):
                checks += trial.finish()
    examples = {name: trial.examples for name, trial in trials.items() if trial.examples}
    failure = next((trial.failure for trial in trials.values() if trial.failure), None)
    return Verification(checks, cases, examples, failure)


def not_run(backend: str, reason: str, name: str = "results") -> Check:
    return Check(name=name, backend=backend, status="not run", detail=reason)


def _open(target: Target, stack: ExitStack) -> Runner:
    runner = stack.enter_context(closing(target.open()))
    if spare_memory := getattr(runner, "spare_memory", None):
        spare_memory()
    release_memory()
    return runner


def _values(shapes: Iterable[Iterable[int]]) -> int:
    return sum(map(math.prod, shapes)) or 1


class _ShapeWatcher:
    """A runner that holds each call to the names, types and shapes that the graph declares."""

    def __init__(self, runner: Runner, interface: Interface) -> None:
        self._runner, self._interface, self.close = runner, interface, runner.close
        self.seen: set[str] = set()
        self.fault: str | None = None

    def run(self, feeds: Tensors) -> Tensors:
        outputs = self._runner.run(feeds)
        self.seen.add(" ".join("x".join(map(str, shape)) for shape in shapes_of(feeds)))
        lengths: dict[str, int] = {}
        declared = [(spec, feeds) for spec in self._interface.inputs]
        declared += [(spec, outputs) for spec in self._interface.outputs]
        for spec, tensors in declared:
            array = tensors[spec.name]
            shape = tuple(
                lengths.setdefault(dim, length) if isinstance(dim, str) else dim
                for dim, length in zip(spec.shape, array.shape, strict=False)
            )
            if (array.dtype.name, array.shape, array.ndim) != (spec.dtype, shape, len(spec.shape)):
                self.fault = self.fault or f"{spec} came as {array.dtype.name} {list(array.shape)}"
        return outputs


class _Trial:
    """One backend's runners, and how they have fared so far."""

    def __init__(
        self, subject: Subject, target: Target, probe: Path | None, stack: ExitStack
    ) -> None:
        self._subject, self._target, backend = subject, target, target.backend
        self._backend = backend.name
        self._scorecard = subject.comparator(backend.name)
        self._why_not_run = "an earlier check stopped the run"
        # Cases of one shape, each with what the model made of it alone.
        self._alone: dict[tuple[tuple[int, ...], ...], list[Expectation]] = {}
        self.examples: list[tuple[str, Tensors, Tensors, Tensors]] = []
        self.failure: Failure | None = None
        runner = _open(target, stack)
        self._watcher = _ShapeWatcher(runner, subject.interface)
        self._model = Session(self._watcher, subject.interface, subject.contract)
        self._probe: Session | None = self._model
        # The probe is an ONNX file, and a bundle keeps no samples to quantize it with.
        uncalibrated = target.artifact.precision == "int8" and not target.artifact.calibration
        quantizes = backend.capabilities_for(target.request).quantizes
        compiles = not backend.compile or backend.availability(target.request).can_compile
        if probe and (backend.framework or (quantizes and uncalibrated) or not compiles):
            self._probe = None
            self._why_not_run = f"it needs a second build, and {backend.name} cannot compile here"
        elif probe:
            artifact = replace(target.artifact, model=probe, folder=probe.parent / backend.name)
            runner = _open(replace(target, artifact=artifact).compile(), stack)
            self._probe = Session(runner, subject.interface, subject.contract, subject.adapter.taps)

    def add(self, expected: Expectation) -> Expectation:
        """Returns the expectation with the limits that were used."""
        for seen in self._observe([expected], "run"):
            expected = self._scorecard.add(expected, seen)
            self._remember_failure([expected])
            sides = [each.results.get(Observation.FINAL) for each in (expected, seen)]
            if sides[0] is not None and sides[1] is not None and len(self.examples) < _EXAMPLES:
                self.examples.append((expected.name, expected.sample, sides[0], sides[1]))
            if (batch := self._subject.interface.batch) and batch.high != 1:
                self._keep_for_batches(expected, seen)
        return expected

    def _keep_for_batches(self, expected: Expectation, seen: Observation) -> None:
        shapes = shapes_of(self._subject.adapter.feed(expected.sample))
        group = self._alone.get(shapes, [])
        if len(group) < _NEIGHBOURS and (group or len(self._alone) < _SHAPES):
            name = f"{expected.name}, in a batch"
            alone = Expectation.of(name, expected.sample, seen.tensors, seen.results)
            alone = replace(alone.with_limits_of(expected), unstable=expected.unstable)
            large = _NEIGHBOURS * _values(shapes) > _MOST_VALUES
            self._alone[shapes] = [*group, alone.thinned() if large else alone]

    def finish(self) -> list[Check]:
        fitting = {shapes: _MOST_VALUES // _values(shapes) for shapes in self._alone}
        order = sorted(fitting, key=lambda each: (fitting[each] < 3, -len(self._alone[each])))
        # At two shapes, since a batch can be right at the traced one alone.
        for shapes in order[:2]:
            self._mix(self._alone[shapes], 3 if shapes is order[0] or fitting[shapes] > 2 else 2)
        for shapes in order[:1]:
            self._mix(self._alone[shapes][::-1], max(2, min(_NEIGHBOURS, fitting[shapes])))
        if (batch := self._subject.interface.batch) and batch.high and not batch.fixed and order:
            smallest = max(order, key=fitting.__getitem__)
            if (size := min(batch.high, fitting[smallest])) > _NEIGHBOURS:
                self._mix(self._alone[smallest], size)
        fault, seen = self._watcher.fault, sorted(self._watcher.seen)
        shown = seen if len(seen) < 4 else [seen[0], f"{seen[-1]} and {len(seen) - 2} more"]
        declared = Check(
            name="shapes",
            backend=self._backend,
            status="failed" if fault else "passed" if seen else "not run",
            detail=fault or f"as declared, for input shapes {', '.join(shown)}",
        )
        return [*self._scorecard.checks(self._why_not_run), declared]

    def _mix(self, group: Sequence[Expectation], size: int) -> None:
        """Run the cases side by side: no result may depend on its neighbours."""
        batch = self._subject.interface.batch
        assert batch is not None
        cases = [group[row % len(group)] for row in range(batch.clamp(size))]
        for alone, seen in zip(cases, self._observe(cases, "batch"), strict=False):
            self._scorecard.add(alone, seen, "batch")
            self._remember_failure(cases)

    def _remember_failure(self, cases: Sequence[Expectation]) -> None:
        if self._scorecard.differs and not self.failure:
            samples = [case.sample for case in cases]
            self.failure = Failure(self._target, samples, max(case.limit for case in cases))

    def _observe(self, cases: Sequence[Expectation], check: str) -> list[Observation]:
        """Run one batch. A model that cannot be run fails the check, and nothing is observed."""
        adapter = self._subject.adapter
        feeds = [adapter.feed(case.sample) for case in cases]
        try:
            outputs = self._model.run(feeds)
            probed: Sequence[Tensors | None] = [None] * len(cases)
            if self._probe:
                probed = outputs if self._probe is self._model else self._probe.run(feeds)
            return list(map(adapter.observe, outputs, probed, (case.sample for case in cases)))
        except UnavailableError as error:
            self._scorecard.skip(check, error.cause)
            return []
        except Exception as error:
            cause = error.cause if isinstance(error, GraphportError) else brief(error)
            self._scorecard.fail(check, f"the model does not run ({cases[0].name}). {cause}")
            return []
