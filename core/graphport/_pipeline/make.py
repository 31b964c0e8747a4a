"""The pipeline: load, export, postprocess, compile, verify, and only then publish."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from graphport._bundle.bundle import Bundle
from graphport._bundle.destination import Destination
from graphport._bundle.manifest import (
    Budget,
    write_manifest,
)
from graphport._bundle.private import publish_private
from graphport._cache.cache import Cache
from graphport._cache.network import network_of
from graphport._errors import GraphportError, RequestError, VerificationError
from graphport._inputs import depends_on, recording
from graphport._pipeline import files
from graphport._pipeline.backends import Delivery
from graphport._pipeline.graph import GraphBuild
from graphport._pipeline.job import Job, settle
from graphport._pipeline.reduce import Reducing
from graphport._progress import stage
from graphport._registry import Registry
from graphport._report.page import add_report
from graphport._samples import gather
from graphport._scratch.workspace import workspace
from graphport._verify.evidence import write_evidence
from graphport._verify.reference import Reference
from graphport.plugin._data import Check, Source, Tensors
from graphport.plugin._options import ConvertOptions, Request
from graphport.plugin._records import Contract

_FAILED, _PRIVATE = "FAILED.txt", "private"


def make(
    registry: Registry,
    source: Source,
    request: Request,
    contract: Contract | None,
    destination: Destination,
    cache: Cache,
    notes: Sequence[str],
    keep: Callable[[Bundle, Sequence[Path]], None],
    cleanup: ExitStack,
) -> Bundle:
    """``keep`` is shown the finished bundle, and the source's files, before it is published."""
    job = settle(registry, source, request, contract, cleanup)
    with stage("request"):
        destination.refuse_overwriting(job.conversion.model.files)
        for path in job.conversion.model.files or [None]:
            depends_on(path)
        work = _Work(job, destination, cache, notes)
    build = GraphBuild(job.recipe, job.conversion, network_of(job, cache))

    with stage("write"), workspace(destination.resolved) as scratch:
        folder, layout = scratch / "finished", destination.layout
        build = work.fill(folder, build, scratch)
        if layout and layout.add_files:
            bundle = Bundle(folder / destination.model_name)
            layout.add_files(bundle, build.conversion)
            files.record_further_files(folder, folder / destination.manifest_name, bundle.manifest)
        if not layout:
            with recording(None):  # its manifest is no input
                keep(Bundle(folder), job.conversion.model.files)
        bundle = destination.publish(folder)
        if (scratch / _PRIVATE).exists():
            publish_private(scratch / _PRIVATE, destination.resolved)
        return bundle


class _Work:
    """Made before the export, so that wrong inputs are refused at once."""

    def __init__(
        self, job: Job, destination: Destination, cache: Cache, notes: Sequence[str]
    ) -> None:
        self._job, self._destination, self._notes = job, destination, notes
        self._options = job.conversion.request.read(ConvertOptions)
        self._reference = Reference(job.conversion, job.task, job.adapter, job.recipe.exporter)
        self._reducing = Reducing(job, job.reducer, cache) if job.reducer else None
        self._calibration = _for_the_compiler(job)
        self._aside = None
        if destination.loose and (self._options.keep_failed or self._options.raw_sample):
            raise RequestError("--keep-failed and --raw-sample are for bundles.", "Leave them out.")
        if self._options.keep_failed:
            self._aside = Destination(
                f"{destination.resolved}-failed", job.source, self._options.replace
            )
            self._aside.refuse_overwriting(job.conversion.model.files)
            self._aside.refuse_foreign_files()

    def fill(self, folder: Path, build: GraphBuild, scratch: Path) -> GraphBuild:
        """Write and verify all files. Returns the build that was delivered."""
        job, layout = self._job, self._destination.layout
        self._folder, self._scratch = folder, scratch
        self._interface = files.interface_of(job, build)
        delivered = folder / self._destination.model_name
        compiled_only = layout and layout.compiled
        self._model = delivered.with_suffix(".onnx") if compiled_only else delivered
        folder.mkdir()
        if not layout:
            files.write_extras(folder, self._interface, build.network)
        files.write_assets(job, build, folder)
        self._common = set(folder.iterdir())
        self._checks = [*job.conversion.model.checks, *self._reference.checks, build.check]
        try:
            checks = self._verified(build)
        except VerificationError as error:
            if self._aside:
                self._keep_failed(self._aside, error)
            raise
        self._checks += checks
        self._delivery.prepare(self._reference.kept, scratch / _PRIVATE)
        if self._options.raw_sample:
            self._write_raw_sample()
        if compiled_only:
            self._model.unlink()
        self._describe(self._reducing.budget() if self._reducing else None)
        return self._build

    def _verified(self, build: GraphBuild) -> list[Check]:
        if not self._reducing:
            return self._deliver(build)
        draft = self._scratch / "fp32.onnx"
        files.write_model(draft, self._interface, build.graph)
        self._build = build
        self._delivery = Delivery(self._job, build, self._interface, draft, True)
        self._checks += self._delivery.verify_draft(self._reference, self._scratch)
        kept = self._reference.kept
        return self._reducing.reduce(build, self._interface, kept, self._scratch, self._deliver)

    def _deliver(self, build: GraphBuild) -> list[Check]:
        _remove(set(self._folder.iterdir()) - self._common)  # of a build that missed the budget
        files.write_model(self._model, self._interface, build.graph)
        loose, scratch = self._destination.loose, self._scratch
        self._build = build
        self._delivery = delivery = Delivery(
            self._job, build, self._interface, self._model, loose, self._calibration
        )
        delivery.compile()
        if self._reducing:
            return delivery.verify_reduced(self._reducing, self._reference, scratch)
        return delivery.verify(self._reference, scratch)

    def _write_raw_sample(self) -> None:
        cases = self._reference.kept
        # One of zeros would hide a wrong order of the values.
        telling = [case for case in cases if any(each.std() for each in case.sample.values())]
        case = next(iter(telling or cases), None)
        run = self._delivery.run_once(case.sample if case else {}, self._scratch)
        assert case
        files.write_raw_sample(self._folder / "sample", self._interface, case.name, *run)

    def _describe(self, budget: Budget | None) -> None:
        """Write the source's results, the report and the manifest."""
        job, destination, delivery = self._job, self._destination, self._delivery
        if self._reference.kept and not destination.loose:
            write_evidence(self._folder / files.EVIDENCE, self._reference.kept)
        delivered = self._folder / destination.model_name
        manifest = files.manifest_of(
            job, self._build, self._interface, delivered, delivery.infos, self._checks, self._notes
        ).model_copy(update={"budget": budget})
        if not destination.loose:
            manifest = add_report(
                self._folder, manifest, job.registry, job.adapter, delivery.sightings
            )
        write_manifest(self._folder / destination.manifest_name, manifest)

    def _keep_failed(self, aside: Destination, error: VerificationError) -> None:
        if not self._model.exists():  # nothing that was reduced got so far
            self._interface = self._interface.model_copy(update={"precision": "fp32"})
            files.write_model(self._model, self._interface, self._build.graph)
        whole = Check(name="conversion", status="failed", detail=error.cause)
        self._checks += [*error.checks, whole]
        try:
            with stage("write", "failed work"), workspace(aside.resolved) as scratch:
                warning = (
                    f"This model has FAILED verification. Do not deploy it.\n\n{error.cause}\n"
                )
                (self._folder / _FAILED).write_text(warning, encoding="utf-8")
                self._describe(None)
                aside.publish(Path(shutil.move(self._folder, scratch / "finished")))
            kept = f"The failed work is in {aside.path}."
        except GraphportError as other:
            kept = f"The failed work could not be kept: {other.cause}"
        error.fix = kept + error.fix.removeprefix("Nothing was written.")


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _for_the_compiler(job: Job) -> Sequence[Tensors]:
    conversion = job.conversion
    asked = conversion.request.read(ConvertOptions).precision
    if job.reducer or asked != "int8" or asked == conversion.model.precision:
        return ()
    return gather(job.registry, conversion, job.adapter, hold_out=False).calibration
