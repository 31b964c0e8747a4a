"""mmdeploy's HDF5 layouts: below a root, a group for each input, with a dataset per sample."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import h5py
import numpy as np

from graphport.plugin import RequestError, Tensors, TensorSpec, limit_tensors, track
from graphport_vision._calibration import network_names, stored_names

_GZIP_LEVEL = 4
# Left to itself, the library lets its cache of the file's index grow to 32 MB with the samples.
_INDEX_CACHE = 256 * 1024


class _Sink(io.FileIO):
    """Holds back a failed write, as on a full disk, until it is closed. HDF5 crashes after one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        size = len(left)
        try:
            while left and not self.error:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def __exit__(self, *raised: object) -> None:
        self.close()
        if self.error:
            raise self.error


def write(root: str, path: Path, samples: Sequence[Tensors], inputs: Sequence[TensorSpec]) -> None:
    with _Sink(path, "w+") as sink, h5py.File(sink, "w") as file:
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.min_size = cache.initial_size = cache.max_size = _INDEX_CACHE
        file.id.set_mdc_config(cache)
        groups = {
            name: file.create_group(f"{root}/{_group_name(stored)}")
            for name, stored in stored_names(inputs).items()
        }
        for index, sample in enumerate(track(samples, "samples")):
            for name, array in sample.items():
                level = _GZIP_LEVEL if array.ndim else None  # a scalar cannot be compressed
                groups[name].create_dataset(str(index), data=array, compression=level)
            if sink.error:
                break


def write_one_input(
    root: str, path: Path, samples: Sequence[Tensors], inputs: Sequence[TensorSpec]
) -> None:
    if len(inputs) > 1:
        raise RequestError(
            "This layout holds one input, and the model takes "
            f"{' and '.join(spec.name for spec in inputs)}.",
            "Use the format vacc-npz, which holds them all.",
        )
    write(root, path, samples, inputs)


def recognises(root: str, path: Path) -> bool:
    try:
        with h5py.File(path, "r") as file:
            _refuse_links(file, path)
            place = file
            for name in root.split("/"):
                if not isinstance(place, h5py.Group) or list(place) != [name]:
                    return False
                place = place[name]
            return isinstance(place, h5py.Group) and all(map(_holds_samples, place.values()))
    except (OSError, KeyError, RuntimeError):  # not HDF5, or damaged
        return False


def read(root: str, path: Path, inputs: Sequence[TensorSpec]) -> list[Callable[[], Tensors]]:
    with h5py.File(path, "r") as file:
        indices = {name: set(group) for name, group in file[root].items()}
    count = max(map(len, indices.values()), default=0)
    for name, present in indices.items():
        if gaps := [index for index in range(count) if str(index) not in present]:
            raise RequestError(
                f"{path} has no sample {gaps[0]} in /{root}/{name}.",
                "Samples are numbered 0, 1, 2 and so on, without gaps. Write the file again.",
            )
    names = network_names([unquote(name) for name in indices], inputs)
    groups = {names[unquote(name)]: f"{root}/{name}" for name in indices}
    return [partial(_read_sample, path, groups, index) for index in range(count)]


def _group_name(name: str) -> str:
    return name.replace("%", quote("%")).replace("/", quote("/", safe=""))


def _holds_samples(group: object) -> bool:
    return isinstance(group, h5py.Group) and all(name.isdigit() for name in group)


def _refuse_links(file: h5py.File, path: Path) -> None:
    """Before any is followed: one may lead to any file of this machine."""

    def is_indirect(name: bytes, link: Any) -> bytes | None:
        return name if link.type != h5py.h5l.TYPE_HARD else None

    if name := file.id.links.visit(is_indirect, info=True):
        raise _elsewhere(path, name.decode(errors="replace"))


def _elsewhere(path: Path, name: str) -> RequestError:
    return RequestError(
        f"{name} in {path} refers to data in another place, which is not read.",
        "Write the samples into the file itself.",
    )


def _read_sample(path: Path, groups: Mapping[str, str], index: int) -> Tensors:
    sample = {}
    with h5py.File(path, "r") as file:
        for name, group in groups.items():
            stored = file[group][str(index)]
            if stored.external or stored.is_virtual:
                raise _elsewhere(path, stored.name)
            limit_tensors(math.prod(stored.shape) * stored.dtype.itemsize, f"A sample of {path}")
            sample[name] = np.asarray(stored[()])
    return sample
