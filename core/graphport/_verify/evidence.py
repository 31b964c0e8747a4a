"""The source's side of each case, and the thinned copy of it that a bundle keeps."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphport._arrays import read_arrays
from graphport.plugin._adapter import Observation
from graphport.plugin._data import Tensors

#: The largest difference between two tensors, as a share of the expected one's peak.
TOLERANCE = 1e-4
# Runtimes approximate sigmoid and softmax to about 1e-7, however small the true value is.
_FLOOR = 1e-6
_STORED_VALUES = 8192
# A source that rounding alone moves may be missed by so many times that move, up to a ceiling.
# Runtimes also fold weights and reorder sums: a trained DETR was up to 9 such moves away.
_TIMES_OWN_ROUNDING, _CEILING = 10, 1e-3


@dataclass(frozen=True)
class Expected:
    """A tensor to compare with: every ``stride``-th of its values."""

    shape: tuple[int, ...]
    peak: float
    stride: int
    values: NDArray[Any]
    limit: float = TOLERANCE

    @classmethod
    def of(cls, array: NDArray[Any], nudged: NDArray[Any] | None = None) -> Expected:
        values = np.ravel(array)
        finite = values[np.isfinite(values)].astype(np.float64)
        expected = cls(array.shape, float(np.abs(finite).max(initial=0)), 1, values)
        moved = 0 if nudged is None else expected.compare(nudged)[0]
        return replace(expected, limit=min(max(TOLERANCE, _TIMES_OWN_ROUNDING * moved), _CEILING))

    def thinned(self) -> Expected:
        stride = max(1, math.ceil(self.values.size / _STORED_VALUES))
        while math.gcd(stride, self.values.size) > 1:  # or it could stay in one row or channel
            stride += 1
        return replace(self, stride=self.stride * stride, values=self.values[::stride].copy())

    def compare(self, array: NDArray[Any]) -> tuple[float, str | None]:
        """The largest difference as a share of the peak, and what is wrong, if anything."""
        if array.shape != self.shape:
            return math.inf, f"has shape {list(array.shape)}, not {list(self.shape)}"
        values = np.ravel(array)[:: self.stride]
        if self.values.dtype.kind != "f":
            unequal = np.count_nonzero(values != self.values)
            return (
                (math.inf, f"differs in {unequal} of {values.size} values")
                if unequal
                else (0, None)
            )
        finite = np.isfinite(self.values)
        if not np.array_equal(values[~finite], self.values[~finite], equal_nan=True):
            return math.inf, "is not infinite or NaN where the source is"
        gap = float(np.abs(values[finite].astype(np.float64) - self.values[finite]).max(initial=0))
        share = gap / (self.peak + _FLOOR / TOLERANCE)
        if share <= self.limit:
            return share, None
        if not math.isfinite(share):
            return math.inf, "holds NaN or infinity"
        return share, f"is off by {share:.1e} of its peak, and {self.limit:.1e} is allowed"

    def gap(self, array: NDArray[Any]) -> float:
        """The RMS error as a share of the RMS. Infinite only if a finite value was lost."""
        if array.shape != self.shape:  # a length that follows the data
            return 1.0
        values = np.ravel(array)[:: self.stride]
        if self.values.dtype.kind != "f":
            return np.count_nonzero(values != self.values) / max(values.size, 1)
        finite = np.isfinite(self.values)
        wanted = self.values[finite].astype(np.float64)
        error = float(np.linalg.norm(values[finite] - wanted))
        floor = _FLOOR / TOLERANCE * math.sqrt(max(wanted.size, 1))
        return error / (float(np.linalg.norm(wanted)) + floor) if math.isfinite(error) else math.inf


@dataclass(frozen=True)
class Expectation:
    """One case, with what the source made of it."""

    name: str
    sample: Tensors
    tensors: Mapping[str, Mapping[str, Expected]]
    results: Mapping[str, Tensors]

    @classmethod
    def of(cls, name: str, sample: Tensors, seen: Observation) -> Expectation:
        tensors = {
            step: {
                key: Expected.of(a, seen.nudged.get(step, {}).get(key)) for key, a in arrays.items()
            }
            for step, arrays in seen.tensors.items()
        }
        return cls(name, sample, tensors, seen.results)

    def thinned(self) -> Expectation:
        tensors = {
            step: {key: expected.thinned() for key, expected in group.items()}
            for step, group in self.tensors.items()
        }
        return replace(self, tensors=tensors)


def write_evidence(path: Path, expectations: Sequence[Expectation]) -> None:
    """An npz file of numbered arrays, and ``index``: JSON that says what each one is."""
    arrays: dict[str, Any] = {}

    def put(array: NDArray[Any]) -> str:
        key = str(len(arrays))
        arrays[key] = array
        return key

    def put_all(tensors: Tensors) -> dict[str, str]:
        return {name: put(array) for name, array in tensors.items()}

    index = [
        {
            "name": case.name,
            "sample": put_all(case.sample),
            "tensors": {
                step: {name: {**vars(t), "values": put(t.values)} for name, t in group.items()}
                for step, group in case.tensors.items()
            },
            "results": {step: put_all(result) for step, result in case.results.items()},
        }
        for case in expectations
    ]
    np.savez_compressed(path, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **arrays)


def read_evidence(path: Path) -> list[Expectation]:
    arrays = read_arrays(path)

    def get_all(keys: Mapping[str, str]) -> Tensors:
        return {name: arrays[key] for name, key in keys.items()}

    def expected(entry: Mapping[str, Any]) -> Expected:
        return Expected(
            **{**entry, "shape": tuple(entry["shape"]), "values": arrays[entry["values"]]}
        )

    return [
        Expectation(
            case["name"],
            get_all(case["sample"]),
            {
                step: {name: expected(entry) for name, entry in group.items()}
                for step, group in case["tensors"].items()
            },
            {step: get_all(keys) for step, keys in case["results"].items()},
        )
        for case in json.loads(arrays["index"].tobytes())
    ]
