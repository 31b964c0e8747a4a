"""``--raw-sample``: one sample's tensors as files that a program in any language can read."""

from __future__ import annotations

import json
from contextlib import closing
from typing import Any

from graphport.plugin import (
    Artifact,
    Build,
    ConversionJob,
    Request,
    Target,
    UnavailableError,
    Verification,
    stacked,
)
from graphport_diagnostics._plugin import RawSampleOptions


def write_raw_sample(job: ConversionJob, build: Build, verification: Verification) -> None:
    """Files are numbered, since a tensor's name need not be a legal one for a file."""
    if not job.conversion.request.read(RawSampleOptions).raw_sample:
        return
    cases = verification.stored_cases
    if not cases or (build.graph.portable and not build.runnable):
        raise UnavailableError(
            "--raw-sample needs the model's outputs, and it cannot be run here.",
            "Leave it out, or convert on a machine where the backend runs.",
        )
    # One of zeros would hide a wrong order of the values.
    case = next((c for c in cases if any(each.std() for each in c.sample.values())), cases[0])
    interface, folder = build.interface, build.model.parent / "sample"
    batch = stacked([job.adapter.feed(case.sample)], interface)
    feeds = dict(zip((spec.name for spec in interface.inputs), batch.values(), strict=True))
    plain = Artifact(build.model, job.workspace, axes=interface.axes)
    target = next(iter(build.runnable), None)
    target = target or Target(job.registry.fallback_backend(), Request(), plain)
    with closing(target.open()) as runner:
        outputs = runner.run(feeds)
    folder.mkdir()
    index: dict[str, Any] = {"case": case.name, "backend": target.backend.name}
    for side, specs, tensors in (
        ("input", interface.inputs, feeds),
        ("output", interface.outputs, outputs),
    ):
        for number, spec in enumerate(specs):
            array, file = tensors[spec.name], f"{side}_{number}.bin"
            (folder / file).write_bytes(array.astype(array.dtype.newbyteorder("<")).tobytes())
            entry = {"name": spec.name, "file": file, "dtype": spec.dtype, "shape": array.shape}
            index.setdefault(f"{side}s", []).append(entry)
    (folder / "index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
