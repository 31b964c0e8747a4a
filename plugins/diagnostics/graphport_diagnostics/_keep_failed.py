"""``--keep-failed``: the work of a failed conversion, marked as failed, beside the output."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from graphport.pipeline import write_bundle
from graphport.plugin import Check, Destination, GraphportError, Work, stage, workspace
from graphport_diagnostics._plugin import KeepFailedOptions


def keep_failed(work: Work, destination: Destination, cause: str) -> str | None:
    job, folder = work.job, work.build.model.parent
    if not job.conversion.request.read(KeepFailedOptions).keep_failed:
        return None
    checks = [*work.verification.checks, Check(name="conversion", status="failed", detail=cause)]
    work = replace(work, verification=replace(work.verification, checks=checks))
    warning = f"This model has FAILED verification. Do not deploy it.\n\n{cause}\n"
    try:
        with stage("write", "failed work"):
            aside = Destination(
                f"{destination.resolved}-failed", job.source.text, job.options.replace
            )
            aside.refuse_overwriting(job.conversion.model.files)
            (folder / "FAILED.txt").write_text(warning, encoding="utf-8")
            write_bundle(work, aside)
            with workspace(aside.resolved) as scratch:
                aside.publish(Path(shutil.move(folder, scratch / "finished")))
    except GraphportError as error:
        return f"The failed work could not be kept: {error.cause}"
    return f"The failed work is in {aside.path}."
