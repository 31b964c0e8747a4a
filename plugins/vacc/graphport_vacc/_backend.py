"""Calling ``vamc compile``, or leaving all that it needs for another machine."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from graphport.plugin import (
    Artifact,
    Availability,
    GraphportError,
    Request,
    UnavailableError,
    note,
    run_program,
)
from graphport_vacc._job import CONFIG, LOG, SCRIPT, SUFFIXES, VDSP, Job, write_job, write_script

_LOG_LINES_SHOWN = 8
_NOT_RUN = "a VACC model runs only in Vastai's own runtime, on its card"
_INSTEAD = (
    "To run its network here, convert the bundle with --backend onnxruntime and --precision fp32."
)


def availability(request: Request) -> Availability:
    if shutil.which("vamc"):
        return Availability(can_run=False, detail=_NOT_RUN, fix=_INSTEAD)
    return Availability(
        can_compile=False,
        can_run=False,
        detail="Vastai's compiler, vamc, is not on the PATH.",
        fix="It comes with the vendor's SDK. Without it, --prepare-only writes a folder "
        f"to compile on a machine that has the SDK.\n{_INSTEAD}",
    )


def refuse_to_run(artifact: Artifact, request: Request) -> NoReturn:
    raise UnavailableError(f"This cannot be run: {_NOT_RUN}.", _INSTEAD)


def prepare(artifact: Artifact, request: Request) -> dict[str, Any]:
    folder = artifact.folder
    if _is_shared(artifact):
        folder /= f"{artifact.model.stem}-vamc"
    job = write_job(folder, artifact, request, None if _is_shared(artifact) else artifact.private)
    write_script(job)
    note(f"To compile, copy the folder {folder.name} to a machine with vamc, and run its {SCRIPT}.")
    if job.samples and _is_shared(artifact):
        note("Its calibration samples show your own images, so keep that folder private.")
    script = (folder / SCRIPT).relative_to(artifact.model.parent)
    return {"script": script.as_posix(), "calibration_files": job.samples}


def compile_model(artifact: Artifact, request: Request) -> dict[str, Any]:
    """Run vamc in a scratch folder, so that the user's images and its leftovers stay behind."""
    with tempfile.TemporaryDirectory(dir=artifact.folder) as scratch:
        job = write_job(Path(scratch).resolve(), artifact, request)
        _run_vamc(job)
        target = artifact.folder / job.name
        made = job.folder / job.made
        made.parent.rename(target)
        for suffix in SUFFIXES:
            (target / f"{made.name}{suffix}").rename(target / f"{job.stem}{suffix}")
        for name in (CONFIG, LOG, VDSP):
            if (job.folder / name).exists():
                (job.folder / name).replace(
                    (target if _is_shared(artifact) else artifact.folder) / name
                )
    prefix = (target / job.stem).relative_to(artifact.model.parent)
    return {"prefix": prefix.as_posix(), "calibration_files": job.samples}


def _is_shared(artifact: Artifact) -> bool:
    """Whether the files go beside a single model file, among the user's own."""
    return artifact.folder == artifact.model.parent


def _run_vamc(job: Job) -> None:
    program = os.path.abspath(shutil.which("vamc") or "vamc")  # noqa: PTH100
    log = job.folder / LOG
    with log.open("wb") as stream:
        try:
            status = run_program([program, "compile", CONFIG], job.folder, stream)
        except OSError as error:
            raise UnavailableError(
                f"{program} cannot be started: {error.strerror}.",
                "Activate the environment of Vastai's SDK, or use --prepare-only.",
            ) from error
    log.write_bytes(log.read_bytes().replace(bytes(job.folder), b"."))
    if status:
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        raise _failure(f"vamc {how}.", log)
    # Status 0 is not known to mean that it succeeded.
    files = [job.folder / f"{job.made}{suffix}" for suffix in SUFFIXES]
    if missing := [file.name for file in files if not (file.is_file() and file.stat().st_size)]:
        raise _failure(f"vamc reported no error, but did not make {', '.join(missing)}.", log)


def _failure(cause: str, log: Path) -> GraphportError:
    """Nothing of a failed conversion is published, so the log is kept elsewhere."""
    with tempfile.NamedTemporaryFile(prefix="vamc-", suffix=".log", delete=False) as kept:
        kept.write(text := log.read_bytes())
    lines = [line.strip()[:300] for line in text.decode(errors="replace").splitlines()]
    ending = "".join(f"\n  {line}" for line in list(filter(None, lines))[-_LOG_LINES_SHOWN:])
    return GraphportError(
        f"{cause} Its log ends:{ending}" if ending else f"{cause} It printed nothing.",
        f"The whole log is {kept.name}. --prepare-only writes the config, to try it by hand.",
    )
