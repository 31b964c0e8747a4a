"""Limits that follow a source's own rounding errors.

The source runs a second time, with noise a few times the size of those errors. A converted model
may differ from it by a small multiple of what that changes. Only the source is measured, so a
fault in the converted model cannot widen its own limit.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from graphport.pipeline import CEILING, FLOOR, TOLERANCE, Expectation, Expected
from graphport.plugin import (
    Case,
    ConversionJob,
    Graph,
    NetworkReference,
    Observation,
    Tensors,
    stage,
)


@dataclass(frozen=True)
class _Scale:
    #: The largest relative noise that an input gets.
    noise: float
    #: The narrowest limit, and the widest with which a case still counts as checked.
    lowest: float
    ceiling: float


#: By the precision that the source computes in.
_SCALES = {
    "fp32": _Scale(2**-20, TOLERANCE, CEILING),
    "fp16": _Scale(2**-10, 1e-2, 0.1),
    "int8": _Scale(2**-10, TOLERANCE, 0.2),
}
# On eight trained and untrained networks, ONNX Runtime was at most as far off as that noise led.
_MARGIN = 3
_FURTHER_DRAWS = 3
_APPROXIMATED = {"Sigmoid", "Softmax", "Tanh", "Erf"}
_SCALING = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def start(job: ConversionJob, network: Graph) -> Callable[[Case], Expectation]:
    return _Rounding(job, network.proto).expect


class _Rounding:
    """Makes the expectations of one source. The first case sets the limits for the others."""

    def __init__(self, job: ConversionJob, network: onnx.ModelProto) -> None:
        model = job.conversion.model
        self._reference, self._adapter = model.reference, job.adapter
        self._noise = job.exporter.rounding_noise
        scale, self._declared = _SCALES[model.precision], job.conversion.capabilities.rounding
        self._scale = replace(scale, lowest=min(max(scale.lowest, self._declared), scale.ceiling))
        self._relative = _exact_outputs(network)
        self._usual: Expectation | None = None

    def expect(self, case: Case) -> Expectation:
        if self._usual is None:
            case = self._with_leeway(case, self._declared)
            measured = self._measured(case, self._run(case))
            self._usual = measured.thinned().changed(self._as_usual)
            return measured
        case = self._with_leeway(case, self._usual.limit)
        expected = self._run(case)
        return replace(expected, measured=cache(partial(self._measured, case, expected)))

    def _run(self, case: Case) -> Expectation:
        seen = self._adapter.expect(self._reference, case)
        expected = Expectation.of(case.name, case.sample, seen.tensors, seen.results)
        expected = expected.changed(self._narrowest)
        expected = expected.with_limits_of(self._usual) if self._usual else expected
        return expected.changed(partial(_widened, Observation(seen.nudged)))

    def _measured(self, case: Case, expected: Expectation) -> Expectation:
        reference = self._reference
        if isinstance(reference, NetworkReference):
            reference = NetworkReference(partial(_run_nudged, reference.run, self._scale.noise))
        draw = partial(self._adapter.expect, reference, replace(case, as_actual=True))
        with stage("verify", "source"), self._noise():
            noisy = draw()
            widened = expected.changed(partial(_widened, noisy))
            # Inputs far from the usual ones often lie at a jump, which one draw can miss.
            amplifies = case.optional and widened.limit > self._scale.lowest
            for _ in range(_FURTHER_DRAWS if amplifies else 0):
                again = widened.changed(partial(_widened, draw()))
                widened = again if again.limit > self._scale.ceiling else widened
        if widened.limit > expected.limit:
            eased = self._with_leeway(case, widened.limit)
            if eased.sample is not case.sample:  # which pixels count as tied is settled there
                widened = self._run(eased).with_limits_of(widened)
        unstable = {
            step
            for step, group in widened.tensors.items()
            if any(each.limit > self._scale.ceiling for each in group.values())
        }
        unstable |= {
            step
            for step, result in widened.results.items()
            if self._adapter.compare(step, result, noisy.results[step], widened.sample)[1]
        }
        return replace(widened, unstable=frozenset(unstable))

    def _with_leeway(self, case: Case, limit: float) -> Case:
        leeway = min(limit, self._scale.ceiling) / TOLERANCE
        sample = self._adapter.with_leeway(case.sample, leeway) if leeway > 1 else case.sample
        return replace(case, sample=sample)

    def _narrowest(self, step: str, key: str, tensor: Expected) -> Expected:
        limit = self._scale.lowest if tensor.values.dtype.kind == "f" else TOLERANCE
        return replace(tensor, limit=limit, floor=0 if key in self._relative else FLOOR)

    def _as_usual(self, step: str, key: str, tensor: Expected) -> Expected:
        """A limit over the ceiling comes from a jump, and says nothing of other cases."""
        jumps = tensor.limit > self._scale.ceiling
        return self._narrowest(step, key, tensor) if jumps else tensor


def _widened(noisy: Observation, step: str, key: str, tensor: Expected) -> Expected:
    array = noisy.tensors.get(step, {}).get(key)
    if array is None:
        return tensor
    if array.shape == tensor.shape and array.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            moved = float(np.nanmax(np.abs(np.ravel(array) - tensor.values), initial=0))
        tensor = replace(tensor, floor=max(tensor.floor, min(_MARGIN * moved, FLOOR)))
    share = _MARGIN * tensor.compare(array)[0]
    if share and array.dtype.kind != "f":  # whole numbers get room only above the usual limit
        share += TOLERANCE
    return replace(tensor, limit=max(tensor.limit, share))


def _run_nudged(run: Callable[[Tensors], Tensors], noise: float, feeds: Tensors) -> Tensors:
    random = np.random.default_rng(0)

    def nudged(array: Any) -> Any:
        if array.dtype.kind != "f":
            return array
        factors = 1 + noise * (2 * random.random(array.shape, np.float32) - 1)
        return np.asarray(array * factors, array.dtype)

    return run({name: nudged(array) for name, array in feeds.items()})


def _exact_outputs(network: onnx.ModelProto) -> Collection[str]:
    """The outputs whose errors shrink with their values, however small those are.

    The others come from a function that runtimes approximate, with no weights after it.
    """
    constants = {tensor.name for tensor in network.graph.initializer}
    constants |= {node.output[0] for node in network.graph.node if node.op_type == "Constant"}
    approximate: set[str] = set()
    for node in network.graph.node:
        rescales = node.op_type in _SCALING or (
            node.op_type in ("Mul", "Div") and constants.intersection(node.input)
        )
        if node.op_type in _APPROXIMATED or (approximate.intersection(node.input) and not rescales):
            approximate.update(node.output)
    return {value.name for value in network.graph.output} - approximate
