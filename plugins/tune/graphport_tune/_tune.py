"""``tune``: from a call to the fastest bundle that keeps the budget."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from graphport import Bundle, VerificationError, convert
from graphport.pipeline import PrivatePaths, describe_bundle
from graphport.plugin import (
    ConvertOptions,
    Destination,
    OpenBundle,
    Registry,
    Request,
    RequestError,
    Shell,
    Source,
    Tuning,
    UnavailableError,
    Verification,
    load_plugins,
    note,
    open_bundle,
    stage,
    workspace,
)
from graphport_cache.snapshot import cpu_name
from graphport_quantize.accuracy import MOST_IN_HOLDOUT, as_check
from graphport_quantize.options import BudgetOptions
from graphport_quantize.samples import split
from graphport_tune._finals import Referee
from graphport_tune._plugin import TuneOptions
from graphport_tune._requests import Requests, as_flags
from graphport_tune._search import Search
from graphport_tune._trials import Trial, Trials


def main(shell: Shell, registry: Registry, /, source: str, **options: Any) -> None:
    bundle = tune(source, **options)
    if (tuning := bundle.manifest.tuning) and not shell.as_json:
        rows = [("", "     ms", "candidate")]
        for each in tuning.candidates:
            name = " ".join([each.backend, each.precision, *as_flags(each.options)])
            milliseconds = f"{each.milliseconds:7.2f}" if each.milliseconds else ""
            rows.append((each.outcome, milliseconds, f"{name}\n  {each.detail}".rstrip()))
        threads = f", --threads {tuning.threads}" if tuning.threads else ""
        shell.table(f"Tuned in {tuning.seconds} s on {tuning.cpu}{threads}", rows, chosen="green")
    shell.report(bundle)


def tune(
    source: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, **options: Any
) -> Bundle:
    """Write the bundle that is fastest on this machine and within ``max_drop`` on ``images``.

    ``source``, ``output`` and the ``options`` are those of ``convert``, with ``threads`` and
    ``time_limit``. What they set is not varied. ``bundle.manifest.tuning`` lists every candidate.
    """
    start = time.monotonic()
    with stage("request"):
        registry = load_plugins()
        request = registry.request("tune", options)
        given = Source.of(source)
        requests = Requests(
            registry, request, Bundle.is_at(Path(given.text)) and Path(given.text).is_dir()
        )
        destination = Destination(output, given.text, request.read(ConvertOptions).replace)
        asked, max_drop = request.read(TuneOptions), request.read(BudgetOptions).max_drop
        if not any(
            c.names_inputs and request.read(c).model_fields_set for c in registry.options("tune")
        ):
            raise _no_inputs()

    with stage("tune"), workspace(destination.resolved) as scratch:
        plain = _plain(source, scratch / "plain", requests, registry.fallback_backend().name)
        opened = open_bundle(registry, plain, "load", {})
        files, holdout = _inputs(opened, request)
        referee = Referee(plain.path, files, holdout, request.given)
        trials = Trials(given.text, requests, scratch, referee, start + asked.time_limit)
        levers = opened.task.levers(plain.manifest.description) if opened.task.levers else ()
        search = Search(trials, levers)
        winner = search.run()
        if winner is None:
            raise _none_passed(search.tried[1:])
        winner.outcome = "chosen"
        notes = list(_doubts(search.tried))
        given_paths = (request.read(each).paths() for each in registry.options("tune"))
        private = PrivatePaths(path for found in given_paths for _, path in found)
        tuning = Tuning(
            cpu=cpu_name(),
            threads=asked.threads,
            max_drop=max_drop,
            seconds=round(time.monotonic() - start),
            candidates=tuple(
                trial.row().model_copy(update={"detail": private.hide(trial.detail)})
                for trial in sorted(search.tried, key=lambda t: t.milliseconds or math.inf)
            ),
        )
        assert winner.bundle
        chosen = open_bundle(registry, winner.bundle, "load", {})
        manifest = chosen.bundle.manifest
        checks = list(manifest.checks)
        if winner.measured:
            check = as_check(winner.measured, max_drop)
            checks.append(check.model_copy(update={"name": "against the plain conversion"}))
        changes = {"tuning": tuning, "checks": tuple(checks), "notes": (*manifest.notes, *notes)}
        examples = referee.plain_examples() if winner is trials.baseline else winner.examples
        found = Verification(checks, examples={winner.choice.backend: examples})
        revised = manifest.model_copy(update=changes)
        describe_bundle(registry, winner.bundle, revised, chosen.adapter, found)
        for text in (*manifest.notes, *notes):
            if text not in plain.manifest.notes:
                note(text)
        return destination.publish(winner.bundle)


def _plain(
    source: str | os.PathLike[str], folder: Path, requests: Requests, backend: str
) -> Bundle:
    try:
        return convert(source, folder, **requests.plain, **requests.for_backend(backend))
    except VerificationError as error:
        if not any(check.needs for check in error.checks):
            raise
    requests.verify_on_inputs()
    return convert(source, folder, **requests.plain, **requests.for_backend(backend))


def _inputs(plain: OpenBundle, request: Request) -> tuple[Sequence[Path], Sequence[Path]]:
    """Those to time with, and those that no calibration sees."""
    if not plain.bundle.verified:
        raise UnavailableError(
            "This source cannot be verified here, so no candidate could be checked.",
            "Convert it, and time the bundle with the `bench` command.",
        )
    if (precision := plain.bundle.manifest.precision) != "fp32":
        raise RequestError(
            f"The source computes in {precision}, and tuning starts from FP32.",
            "Tune the FP32 model that this one was made from.",
        )
    if plain.task.meter is None:
        raise RequestError(
            f"The {plain.task.name} task cannot measure what a candidate loses.",
            "Convert it for each backend, and compare them with the `bench` command.",
        )
    paths = plain.adapter.user_inputs(request, ())
    if not paths:
        raise _no_inputs()
    plain.task.meter(plain.adapter, request)  # which refuses wrong labels
    calibration, holdout = split(paths, request, plain.adapter)
    return [*calibration, *holdout], holdout[:MOST_IN_HOLDOUT]


def _doubts(tried: Sequence[Trial]) -> Iterator[str]:
    if any(trial.outcome == "out of time" for trial in tried):
        yield "Time ran out for some candidates. A longer --time-limit may find a faster one."


def _no_inputs() -> RequestError:
    return RequestError(
        "Tuning needs inputs to time and to judge with, and none were given.",
        "Give --images with a folder of typical ones. No labels are needed.",
    )


def _none_passed(tried: Sequence[Trial]) -> VerificationError:
    rows = "".join(f"\n  {trial.choice}: {trial.outcome}. {trial.detail}" for trial in tried)
    return VerificationError(
        f"None of the candidates that were asked for has passed.{rows}",
        "Nothing was written. Allow more backends or precisions, or a larger --max-drop.",
    )
