"""Checking a bundle again, with no source at hand."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from graphport.pipeline import Scorecard, Subject, run_checks, stored_expectations
from graphport.plugin import OpenBundle, PrecisionSearch, UnavailableError, Verification, track

__all__ = ["verify_bundle"]


def verify_bundle(opened: OpenBundle) -> Verification:
    """Check an ``opened`` bundle against the results of its source that it keeps."""
    bundle, manifest, targets = opened.bundle, opened.bundle.manifest, opened.targets
    files = bundle.check_files()
    if files.status == "failed" and bundle.changed_files():
        return Verification([files])
    cases = stored_expectations(bundle)
    states = [target.backend.availability(target.request) for target in targets]
    if not any(state.can_run for state in states):
        raise UnavailableError(f"Nothing was verified. {states[0].detail}", states[0].fix)
    exact = partial(Scorecard, opened.adapter, stored=True)
    subject = Subject(manifest, opened.adapter, opened.contract, bundle.model, targets, exact)
    if not (manifest.budget or manifest.precision != manifest.source_precision):
        found = run_checks(subject, track(cases, "inputs"))
    elif search := opened.registry.sole(PrecisionSearch):
        found = search.verify(subject, manifest, opened.task, cases)
    else:
        raise opened.registry.lacks(f"plugin that checks {manifest.precision} models")
    failed = [check for check in manifest.checks if check.name == "conversion"]
    # An edited manifest is run all the same, since the step that then fails says more.
    return replace(found, checks=[*found.checks, *failed, files])
