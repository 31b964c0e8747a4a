"""The source's side of each case, and the thinned copy of it that a bundle keeps."""

from __future__ import annotations

import json
import math
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from graphport._bundle.manifest import Tensors
from graphport._support.files import read_arrays

#: The largest difference between two tensors, as a share of the expected one's peak, for a source
#: that does not amplify rounding errors.
TOLERANCE = 1e-4
#: A case in which rounding explains a larger difference than this does not count as checked.
CEILING = 5e-3
#: Runtimes approximate sigmoid and softmax to about 1e-7, however small the true value is.
FLOOR = 1e-6
_STORED_VALUES = 8192


def _parts(values: NDArray[Any]) -> list[NDArray[Any]]:
    """Pieces that fit the CPU's cache. A whole tensor in float64 can take a gigabyte."""
    return np.array_split(values, values.size // 2**16 + 1)


@dataclass(frozen=True)
class Expected:
    """A tensor to compare with: every ``stride``-th of its values."""

    shape: tuple[int, ...]
    peak: float
    stride: int
    values: NDArray[Any]
    #: A difference may be this share of the peak, plus the floor.
    limit: float = TOLERANCE
    floor: float = FLOOR

    @classmethod
    def of(cls, array: NDArray[Any]) -> Expected:
        values = np.ravel(array)
        finite = (part[np.isfinite(part)].astype(np.float64) for part in _parts(values))
        peak = max(float(np.abs(part).max(initial=0)) for part in finite)
        return cls(array.shape, peak, 1, values)

    @property
    def all_nan(self) -> bool:
        return bool(self.values.size and all(np.isnan(p).all() for p in _parts(self.values)))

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
        if self.values.dtype.kind != "f":  # here the share is that of the values that differ
            unequal = int(np.count_nonzero(values != self.values))
            share = unequal / max(values.size, 1)
            tied = self.limit > TOLERANCE and share <= self.limit
            fault = f"differs in {unequal} of {values.size} values"
            return share, fault if unequal and not tied else None
        gap = 0.0
        for given, wanted in zip(_parts(values), _parts(self.values), strict=True):
            if not (finite := np.isfinite(wanted)).all():
                if not np.array_equal(given[~finite], wanted[~finite], equal_nan=True):
                    return math.inf, "is not infinite or NaN where the source is"
                given, wanted = given[finite], wanted[finite]
            gaps = np.abs(np.subtract(given, wanted, dtype=np.float64))
            if not math.isfinite(gap := float(gaps.max(initial=gap))):
                return math.inf, "holds NaN or infinity"
        share = gap / (self.peak + self.floor / self.limit + sys.float_info.min)
        if share <= self.limit:
            return share, None
        if not self.peak:
            return share, f"reaches {gap:.1e}, and is 0 in the source"
        return share, f"is off by {share:.1e} of its largest value, and {self.limit:.1e} is allowed"


@dataclass(frozen=True)
class Expectation:
    """One case, with what the source made of it."""

    name: str
    sample: Tensors
    tensors: Mapping[str, Mapping[str, Expected]]
    results: Mapping[str, Tensors]
    #: The steps in which rounding alone changes the source's own answer to this case.
    unstable: frozenset[str] = frozenset()
    #: While the source is at hand: the same, with limits that were measured on this very case.
    measured: Callable[[], Expectation] | None = None
    #: "stored" goes into the bundle. The others are the user's own, and never do. Of those,
    #: "private" is kept in memory for the checks at a lower precision.
    use: Literal["stored", "private", "once"] = "stored"

    @classmethod
    def of(
        cls,
        name: str,
        sample: Tensors,
        arrays: Mapping[str, Tensors],
        results: Mapping[str, Tensors],
    ) -> Expectation:
        tensors = {
            step: {key: Expected.of(array) for key, array in group.items()}
            for step, group in arrays.items()
        }
        return cls(name, sample, tensors, results)

    @property
    def limit(self) -> float:
        """The widest of its tensors' limits."""
        limits = (each.limit for group in self.tensors.values() for each in group.values())
        return max(limits, default=TOLERANCE)

    def changed(self, change: Callable[[str, str, Expected], Expected]) -> Expectation:
        """With what ``change`` makes of each step's name, tensor's name and tensor."""
        tensors = {
            step: {key: change(step, key, each) for key, each in group.items()}
            for step, group in self.tensors.items()
        }
        return replace(self, tensors=tensors)

    def with_limits_of(self, other: Expectation) -> Expectation:
        def change(step: str, key: str, own: Expected) -> Expected:
            model = other.tensors.get(step, {}).get(key, own)
            return replace(own, limit=model.limit, floor=model.floor)

        return self.changed(change)

    def thinned(self) -> Expectation:
        return replace(self.changed(lambda step, key, each: each.thinned()), measured=None)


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
            "unstable": sorted(case.unstable),
        }
        for case in expectations
    ]
    arrays["index"] = np.frombuffer(json.dumps(index).encode(), np.uint8)
    # numpy.savez_compressed has no level, and at zlib's default it outlasts a small conversion.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_evidence(path: Path) -> list[Expectation]:
    arrays = read_arrays(path)

    def get_all(keys: Mapping[str, str]) -> Tensors:
        return {name: arrays[key] for name, key in keys.items()}

    def expected(entry: Mapping[str, Any]) -> Expected:
        read = {"shape": tuple(entry["shape"]), "values": arrays[entry["values"]]}
        return Expected(**{**entry, **read})

    return [
        Expectation(
            case["name"],
            get_all(case["sample"]),
            {
                step: {name: expected(entry) for name, entry in group.items()}
                for step, group in case["tensors"].items()
            },
            {step: get_all(keys) for step, keys in case["results"].items()},
            frozenset(case.get("unstable", ())),
        )
        for case in json.loads(arrays["index"].tobytes())
    ]
