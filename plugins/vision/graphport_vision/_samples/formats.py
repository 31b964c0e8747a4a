"""Declares the calibration formats."""

from functools import partial

from graphport.plugin import CalibrationFormat, deferred


def _hdf5(name: str, summary: str, root: str, *, for_one_input: bool) -> CalibrationFormat:
    write, recognises, read = (
        partial(deferred(f"graphport_vision._samples.hdf5:{function}"), root)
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
        write=deferred("graphport_vision._samples.npz:write"),
        recognises=deferred("graphport_vision._samples.npz:recognises"),
        replaces=deferred("graphport_vision._samples.npz:was_written_here"),
        read=deferred("graphport_vision._samples.npz:read"),
    ),
)
