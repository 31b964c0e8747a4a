"""Declares the formats of calibration sets, and what they call a network's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from graphport.plugin import CalibrationFormat, TensorSpec, deferred

IMAGE_GROUP = "input"


def _hdf5(name: str, summary: str, root: str, *, for_one_input: bool) -> CalibrationFormat:
    write, recognises, read = (
        partial(deferred(f"graphport_vision._calibration.hdf5:{function}"), root)
        for function in ("write_one_input" if for_one_input else "write", "recognises", "read")
    )
    return CalibrationFormat(
        name=name,
        summary=summary,
        one_shape=for_one_input,
        write=write,
        recognises=recognises,
        read=read,
    )


FORMATS = (
    _hdf5(
        "tensorrt-h5",
        "an HDF5 file with /calib_data/end2end/input/<index>, as mmdeploy has it for TensorRT",
        "calib_data/end2end",
        for_one_input=False,
    ),
    _hdf5(
        "vacc-h5",
        "an HDF5 file with /calib_data/input/<index>, as mmdeploy has it for VACC",
        "calib_data",
        for_one_input=True,
    ),
    CalibrationFormat(
        name="vacc-npz",
        summary="a folder with an .npz file for each sample, as the vamc compiler reads it",
        folder=True,
        one_shape=True,
        write=deferred("graphport_vision._calibration.npz:write"),
        recognises=deferred("graphport_vision._calibration.npz:recognises"),
        replaces=deferred("graphport_vision._calibration.npz:was_written_here"),
        read=deferred("graphport_vision._calibration.npz:read"),
    ),
)


def stored_names(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """mmdeploy calls the image ``input``, whatever its name. Other inputs keep theirs."""
    names = {spec.name: spec.name for spec in inputs}
    if IMAGE_GROUP not in names:
        image = next((spec for spec in inputs if len(spec.shape) == 4), inputs[0])
        names[image.name] = IMAGE_GROUP
    return names


def network_names(stored: Sequence[str], inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """The way back, which also takes the network's own names."""
    back = {theirs: ours for ours, theirs in stored_names(inputs).items() if ours not in stored}
    return {name: back.get(name, name) for name in stored}
