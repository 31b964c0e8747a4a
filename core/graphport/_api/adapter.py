"""What the core asks of a task in order to predict, verify and score."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from graphport._api.data import Plan, ValidationSet
from graphport._bundle.manifest import Tensors
from graphport._options import Request
from graphport._support.messages import RequestError


class Result(Protocol):
    """A task's typed answer for one input."""

    def to_json(self) -> dict[str, Any]: ...

    def lines(self) -> list[str]:
        """The answer as text, for a person."""


@dataclass(frozen=True)
class NetworkReference:
    """The reference of a source that is already a graph: a way to run it, unchanged."""

    run: Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Case:
    """One input to verify with."""

    name: str
    #: The input as a predictor takes it, and what ``Adapter.prepare`` made of it. A stored case,
    #: to which a bundle's network is held before it serves as the source, has no item.
    item: Any
    sample: Tensors
    #: Whether the bundle may keep it. The user's own data stays out.
    keep: bool
    #: It may lie outside of what the source takes. It is left out if the source raises an error
    #: or gives NaN.
    optional: bool = False
    #: What ``Adapter.expect`` makes of it will be the ``actual`` side in ``Adapter.compare``.
    as_actual: bool = False


@dataclass(frozen=True)
class Observation:
    """What one side, the source or the converted model, made of a case.

    Both mappings go by step, in the order of the data's way, and each step becomes a check.
    """

    #: The step of ``results`` that holds the model's final answer, if the task has one.
    FINAL: ClassVar[str] = "results"
    #: Tensors before any selection. The core compares them value by value.
    tensors: Mapping[str, Tensors]
    #: Results after selection, which ``Adapter.compare`` compares.
    results: Mapping[str, Tensors] = field(default_factory=dict)
    #: ``tensors`` again, from an input that was moved by about its rounding error. The limits
    #: follow from that. Needed only where the core cannot do it: see ``Exporter.rounding_noise``.
    nudged: Mapping[str, Tensors] = field(default_factory=dict)


class Adapter(ABC):
    """A task, bound to one model's description: from inputs to tensors, and back to results.

    It handles one input at a time. Where the plan has a batch, feeds and outputs have a first
    axis of length 1, and the core stacks and splits them.
    """

    #: What an input is called in ``run --json``.
    item_name = "input"

    def read(self, path: Path) -> Any:
        """A file's content, as ``prepare`` takes it. Timing starts after this."""
        return path

    def frames(self, item: Any) -> Iterable[Any] | None:
        """The inputs in an ``item`` that holds several, such as a video's path. Otherwise None.

        It should read them one by one. For progress, it may have ``__length_hint__``.
        """
        return None

    def examples(self) -> Sequence[Any]:
        """Typical inputs, in memory, for ``bench`` to time where the user names none."""
        return ()

    @abstractmethod
    def prepare(self, item: Any) -> Tensors:
        """Make a sample: all that is needed to feed the model and to read its answer."""

    @abstractmethod
    def feed(self, sample: Tensors) -> Tensors:
        """The graph's inputs for a sample, in the graph's order."""

    def network_feed(self, sample: Tensors) -> Tensors:
        """The raw network's inputs for a sample, where the graph has other ones."""
        return self.feed(sample)

    def item_for(self, feed: Tensors) -> Any:
        """An input that ``prepare`` takes, from a stored feed of the raw network."""
        return feed

    def user_inputs(self, request: Request, fallback: Sequence[ValidationSet]) -> Sequence[Path]:
        """The files that a conversion's options name, or else those of the fallback."""
        return ()

    def use_assets(self, locate: Callable[[str], Path]) -> None:  # noqa: B027
        """Told how to find the model's ``assets`` by name, before any sample is made."""

    def use_model(self, run: Callable[[Sequence[Tensors]], Sequence[Tensors]]) -> None:  # noqa: B027
        """Told by a predictor how to run further feeds, where ``interpret`` needs several."""

    def with_options(self, request: Request) -> Adapter:
        """The adapter for one call of a predictor that was given keywords."""
        raise RequestError(
            f"This model takes no options for one call: {', '.join(request.given)}.",
            "Give them to graphport.load.",
        )

    @abstractmethod
    def interpret(self, outputs: Tensors, sample: Tensors) -> Result:
        """The result that the graph's outputs stand for."""

    @abstractmethod
    def find(self, paths: Sequence[Path]) -> Sequence[Path]:
        """The input files among, and below, the paths given to ``run``."""

    def filtered(self, result: Any) -> Any:
        """What a predictor returns of a result, where ``load`` had options for that."""
        return result

    def present(self, path: Path, result: Any, *, complete: bool) -> Result:
        """Apply ``run``'s options to a result. ``complete`` asks for all of it, as JSON does."""
        presented: Result = result
        return presented

    def present_frames(
        self, path: Path, results: Iterable[Any], *, complete: bool
    ) -> Iterator[Result]:
        """The same for the ``results`` of a file's ``frames``, as they come."""
        return (self.present(path, result, complete=complete) for result in results)

    def evaluate(self, predict: Callable[[Any], Any]) -> Mapping[str, float | int]:
        """Score the model on the labelled data that ``eval``'s options name."""
        raise RequestError("This kind of model has no metric.", "Use `run` to see its outputs.")

    @abstractmethod
    def cases(self, plan: Plan, request: Request) -> Sequence[Callable[[], Case]]:
        """Makers of the inputs to verify with. They vary every axis but the plan's batch.

        For the time left, a maker may have an attribute ``cost``, which is 1 for a usual input.
        """

    @abstractmethod
    def expect(self, reference: Any, case: Case) -> Observation:
        """The source's side. ``reference`` is the loader's, or a ``NetworkReference``."""

    @abstractmethod
    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        """The converted side, from the outputs of the model and of its probe.

        The probe is a copy of the model with ``taps`` as further outputs and ``probe_constants``
        in place. It is None where it cannot be compiled; leave out the steps that need it.
        """

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        """Compare results: how many agree, and a description of the first fault, if any."""
        raise NotImplementedError

    def with_leeway(self, sample: Tensors, leeway: float) -> Tensors:
        """The sample for a source whose rounding errors are ``leeway`` times the usual limit.

        A task that compares results notes the factor there, and widens its own limits by it.
        """
        return sample

    @property
    def optional_steps(self) -> Sequence[str]:
        """Steps of results that may find nothing, as other steps check all of the graph.

        If any other step finds nothing in every case, the conversion fails.
        """
        return ()

    def better_inputs(self) -> str:
        """A sentence that says how to give inputs on which the model finds something."""
        return f"Give some typical {self.item_name}s of your own."

    @property
    def taps(self) -> Sequence[str]:
        """Inner tensors of the graph that ``observe`` reads."""
        return ()

    @property
    def probe_constants(self) -> Tensors:
        """New values for initializers, such as a threshold so low that something is found."""
        return {}

    def pictures(
        self, cases: Sequence[tuple[str, Tensors, Tensors, Tensors]]
    ) -> Sequence[tuple[str, bytes, bytes]]:
        """For the report: titles, each with a JPEG of the source's side and one of the model's.

        It gets the name and sample of some cases, and what the final step saw on each side.
        """
        return ()

    def picture(self, path: Path, result: Any) -> bytes | None:
        """A JPEG of a user's input with its ``result``, for a page that the user asked for."""
        return None

    def snippet(self) -> str | None:
        """For ``client``: Python that makes ``inputs``, the graph's in order, of the file ``path``.

        It runs in the bundle's folder, has numpy as ``np``, and uses nothing of graphport. A
        task on images needs it only if its description's ``preprocess`` does not say all.
        """
        return None

    @abstractmethod
    def fingerprint(self) -> Any:
        """JSON data that differs whenever the source's side of a case would."""
