"""A flat folder with an .npz file for each sample, whose keys are the names of the inputs."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import Tensors, TensorSpec, is_litter, read_arrays, track
from graphport_vision._calibration import network_names

# In each archive's comment, to tell these files from arrays of the user's own.
_MARK = b"graphport calibration sample"


def write(path: Path, samples: Sequence[Tensors], inputs: Sequence[TensorSpec]) -> None:
    path.mkdir()
    for index, sample in enumerate(track(samples, "samples")):
        arrays: Any = sample
        np.savez(file := path / f"{index:06}.npz", **arrays)
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = _MARK


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(_files(path))


def was_written_here(path: Path) -> bool:
    def marked(file: Path) -> bool:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.comment == _MARK
        except (OSError, zipfile.BadZipFile):
            return False

    return all(is_litter(entry) or marked(entry) for entry in path.iterdir())


def read(path: Path, inputs: Sequence[TensorSpec]) -> list[Callable[[], Tensors]]:
    return [partial(_read_sample, file, inputs) for file in _files(path)]


def _files(folder: Path) -> list[Path]:
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() == ".npz" and not file.name.startswith(".")
    ]
    return sorted(files, key=lambda file: (len(file.name), file.name))  # 9 before 10


def _read_sample(file: Path, inputs: Sequence[TensorSpec]) -> Tensors:
    arrays = read_arrays(file)
    return {ours: arrays[key] for key, ours in network_names(list(arrays), inputs).items()}
