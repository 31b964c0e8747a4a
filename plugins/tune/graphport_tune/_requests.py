"""Dealing a tuning's options out to the conversions that read them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphport.plugin import (
    Backend,
    Cache,
    ConvertOptions,
    Lever,
    Options,
    PrecisionSearch,
    Reducer,
    Registry,
    Request,
    RequestError,
    flag,
)
from graphport_quantize.options import BudgetOptions, SampleOptions
from graphport_tune._plugin import TuneOptions


@dataclass(frozen=True)
class Choice:
    """One way to convert the source."""

    backend: str
    precision: str
    levers: Sequence[Lever] = field(default=())

    @property
    def form(self) -> dict[str, Any]:
        return {name: value for lever in self.levers for name, value in lever.options.items()}

    def __str__(self) -> str:
        return " ".join([self.backend, self.precision, *as_flags(self.form)])


def as_flags(options: Mapping[str, Any]) -> list[str]:
    return [
        flag(name, value) + ("" if isinstance(value, bool) else f" {value}")
        for name, value in options.items()
    ]


def unchecked(registry: Registry) -> dict[str, Any]:
    """The options for a bundle that is only timed."""
    return {"verify": False, "cache": False if registry.all(Cache) else None}


class Requests:
    def __init__(self, registry: Registry, request: Request, from_bundle: bool) -> None:
        self._registry = registry
        self._given = request.given
        asked = request.read(ConvertOptions)
        if asked.prepare_only or not asked.verify:
            option = "--prepare-only" if asked.prepare_only else "--no-verify"
            raise RequestError(
                f"{option} does not apply: tuning runs and checks its candidates.", "Leave it out."
            )
        if self._given.get("keep_failed"):
            raise RequestError(
                "--keep-failed does not apply: tuning lists its failed candidates.",
                "Convert with that candidate's flags to keep it.",
            )
        self.backends = [registry.get(Backend, name) for name in dict.fromkeys(asked.backend)]
        self.backends = self.backends or list(registry.all(Backend))
        self.precision = self._given.get("precision")
        self._inputs = self._of(each for each in registry.options("tune") if each.names_inputs)
        records = [*registry.all(Backend), *registry.all(Reducer)]
        varying = self._of(each for record in records for each in record.options)
        varying |= self._of([BudgetOptions, SampleOptions, TuneOptions]) | self._inputs
        #: For the loader and the task. They hold for every candidate.
        self.common = {
            name: value
            for name, value in self._given.items()
            if name not in {*varying, "backend", "precision"}
        }
        #: For the FP32 conversions, of which the first is what the candidates are measured against.
        self.plain = self.common | ({"precision": "fp32"} if from_bundle else {})
        self._refuse_idle(set(varying))

    def verify_on_inputs(self) -> None:
        """For a model that finds nothing in the built-in examples. It takes longer."""
        self.plain |= self._inputs | {"annotations": None}

    def offers(self, lever: Lever) -> bool:
        """What the user has set stays as it is."""
        return not self._given.keys() & lever.options.keys()

    def for_backend(self, name: str) -> dict[str, Any]:
        return {"backend": name, **self._of(self._registry.get(Backend, name).options)}

    def final(self, choice: Choice) -> dict[str, Any]:
        options = self.common | self.chosen(choice)
        if choice.precision == "fp32":
            options = self.plain | options
        else:
            options |= self._inputs | self._of([BudgetOptions]) | {"seed": self._given.get("seed")}
        if choice.precision == "int8":
            options |= self._of([SampleOptions])
        return options

    def chosen(self, choice: Choice) -> dict[str, Any]:
        reducers = [each for each in self._registry.all(Reducer) if each.name == choice.precision]
        return {
            **self.for_backend(choice.backend),
            **self._of(options for reducer in reducers for options in reducer.options),
            **choice.form,
            "precision": choice.precision,
        }

    def _of(self, classes: Iterable[type[Options]]) -> dict[str, Any]:
        names = {name for options in classes for name in options.model_fields}
        return {name: value for name, value in self._given.items() if name in names}

    def _refuse_idle(self, varying: set[str]) -> None:
        reducers = [
            each for each in self._registry.all(Reducer) if self.precision in (None, each.name)
        ]
        records = [*self.backends, *reducers, *self._registry.all(PrecisionSearch)]
        read = self._of(self._registry.options("tune", records)) | self._inputs
        if self.precision not in (None, "int8"):
            read.pop("calibration", None)
        if idle := sorted(varying - read.keys()):
            raise RequestError(
                f"No candidate reads {', '.join(map(flag, idle))}.",
                "Leave that out, or allow more with --backend and --precision.",
            )
