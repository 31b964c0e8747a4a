"""From a recipe to its jobs. All that is wrong with it is found here, before any work."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from graphport.pipeline import choose_backends
from graphport.plugin import (
    ConvertOptions,
    Registry,
    Request,
    RequestError,
    UnavailableError,
    user_path,
)
from graphport_batch._document import Document, Place
from graphport_batch._job import RecipeJob
from graphport_batch._keys import OWN, Keys

RECIPE_FORMAT = 1
_MOST_JOBS = 10_000
#: By option: where it stands, and its value or, in a matrix, its values.
_Settings = dict[str, tuple[Place, Any]]


def read_recipe(path: Path, registry: Registry, *, trusted: bool) -> list[RecipeJob]:
    reader = _Reader(Document(path), registry, Keys(registry, trusted=trusted))
    jobs = list(reader.jobs())
    _refuse_overlaps(jobs)
    return jobs


class _Reader:
    def __init__(self, document: Document, registry: Registry, keys: Keys) -> None:
        self._document, self._registry, self._keys = document, registry, keys
        self._error = document.error

    def jobs(self) -> Iterator[RecipeJob]:
        top = dict(self._document.values)
        self._check_version(top.pop("format_version", RECIPE_FORMAT))
        tables = top.pop("jobs", [{}])
        if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
            raise self._error(Place(None, "jobs"), "it lists no jobs.", "Start each with [[jobs]].")
        shared, count = self._settings(top, None), 0
        listed = "jobs" in self._document.values
        for number, table in enumerate(tables, 1):
            settings = shared | self._settings(table, number)
            if "source" not in settings:
                place = Place(number if listed else None, "source")
                raise self._error(place, "it is missing.", 'Add source = "model.pth".')
            axes = {name: values for name, (place, values) in settings.items() if place.in_matrix}
            if (count := count + math.prod(map(len, axes.values()))) > _MOST_JOBS:
                raise RequestError(
                    f"{self._document.path} has more than {_MOST_JOBS} jobs.", "Split it."
                )
            for values in itertools.product(*axes.values()):
                yield self._job(settings, dict(zip(axes, values, strict=True)), number)

    def _check_version(self, version: Any) -> None:
        if type(version) is int and version > RECIPE_FORMAT:
            raise UnavailableError(
                f"{self._document.path} has format {version}, "
                f"and this graphport reads up to {RECIPE_FORMAT}.",
                "Upgrade graphport.",
            )
        if type(version) is not int or version < 1:
            raise self._error(
                Place(None, "format_version"), f"it cannot be {version!r}.", "Give 1."
            )

    def _settings(self, table: Mapping[str, Any], job: int | None) -> _Settings:
        matrix = table.get("matrix", {})
        if not isinstance(matrix, dict):
            fix = "Start it with [matrix], and give each option a list."
            raise self._error(Place(job, "matrix"), "it is not a table.", fix)
        entries = [(Place(job, key), value) for key, value in table.items() if key != "matrix"]
        entries += [(Place(job, key, in_matrix=True), value) for key, value in matrix.items()]
        settings: _Settings = {}
        for place, value in entries:
            try:
                if (name := self._keys.name(place.key)) in settings:
                    raise RequestError("it is set twice.", f"Remove it, or {settings[name][0]}.")
                if place.in_matrix and not (value and isinstance(value, list)):
                    raise RequestError(f"it cannot be {value!r}.", "Give a list of values.")
                for each in value if place.in_matrix else [value]:
                    self._keys.check(name, each)
            except RequestError as error:
                raise self._error(place, error.cause, error.fix) from None
            settings[name] = place, value
        return settings

    def _job(self, settings: _Settings, varied: dict[str, Any], number: int) -> RecipeJob:
        values = {name: value for name, (_, value) in settings.items()} | varied
        options = {name: value for name, value in values.items() if name not in OWN}
        if refused := self._keys.check_together(options):
            name, error = refused
            raise self._error(settings[name][0], error.cause, error.fix)
        return RecipeJob(
            folder=self._document.path.absolute().parent,
            source=values["source"],
            name=self._output(settings, values, varied),
            options=options,
            needs_gpu=values.get("gpu", self._needs_gpu(options, settings)),
            number=number,
        )

    def _output(
        self, settings: _Settings, values: Mapping[str, Any], varied: Mapping[str, Any]
    ) -> str:
        words = {name: _word(value) for name, value in values.items()}
        words["source"] = _word(PurePath(values["source"].replace(":", "/")).stem)
        if "output" not in values:
            return "-".join(words[n] for n in dict.fromkeys(["source", *varied])) + "-bundle"

        def filled(match: re.Match[str]) -> str:
            if (name := match[1].replace("-", "_")) not in words or name == "output":
                known = ", ".join(f"{{{each}}}" for each in words if each != "output")
                cause = f"this job sets nothing for {match[0]}."
                raise self._error(settings["output"][0], cause, f"It has {known}.")
            return words[name]

        return re.sub(r"\{([^{}]*)\}", filled, values["output"])

    def _needs_gpu(self, options: dict[str, Any], settings: _Settings) -> bool:
        request = Request(options)
        asked = request.read(ConvertOptions)
        try:
            backends = choose_backends(self._registry, asked.backend)
        except RequestError as error:
            if "backend" not in settings:
                return False
            raise self._error(settings["backend"][0], error.cause, error.fix) from None
        except UnavailableError:  # a cluster's workers may have it, and else the job says so
            return False
        wanted = any(each.needs_gpu and each.needs_gpu(request) for each in backends)
        return wanted and not asked.prepare_only


def _word(value: Any) -> str:
    """A value as a part of a folder's name."""
    if isinstance(value, list):
        return "+".join(map(_word, value))
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub(r"[^\w.+-]+", "-", text).strip(".") or "-"


def _refuse_overlaps(jobs: Sequence[RecipeJob]) -> None:
    """Without regard to letter case, so that a recipe means the same on every file system."""

    def nest(path: Path) -> list[str]:
        return [str(each).casefold() for each in (path, *path.parents)]

    writers: dict[str, RecipeJob] = {}
    for job in jobs:
        if (first := writers.setdefault(nest(job.output)[0], job)) is not job:
            who = f"Job {job.number} writes" if first.number == job.number else None
            raise RequestError(
                f"{who} {job.name} twice."
                if who
                else f"Jobs {first.number} and {job.number} both write {job.name}.",
                'Give each its own folder, as in output = "out/{source}-{precision}".',
            )
    for job in jobs:
        for what, folders in (
            (f"output {job.name}", nest(job.output)[1:]),
            (f"source {job.source}", nest((job.folder / user_path(job.source)).resolve())),
        ):
            if other := next((writers[each] for each in folders if each in writers), None):
                raise RequestError(
                    f"The {what} of job {job.number} lies in the output of job {other.number}.",
                    "Jobs run in any order. Choose another folder, or use a second recipe.",
                )
