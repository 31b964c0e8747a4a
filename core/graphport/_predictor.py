"""Opening a bundle, and running samples through its model in batches."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from graphport._api.adapter import Adapter
from graphport._api.backends import Artifact, Backend, Runner, Target
from graphport._api.records import Contract, Task
from graphport._api.registry import Registry, stored_options
from graphport._bundle.bundle import Bundle
from graphport._bundle.manifest import Interface, Tensors
from graphport._discovery import load_plugins
from graphport._options import Request, RuntimeOptions
from graphport._support.messages import RequestError, UnavailableError, note, stage
from graphport._support.threads import read_ahead

# Larger batches gain little, and their memory grows with them.
_LARGEST_BATCH = 8
#: A sample, and the graph's inputs for it.
_Prepared = tuple[Tensors, Tensors]


class Predictor:
    """Call it with one input for one result, or with a list for a list. Made by ``load``.

    An input that holds several, such as a video or an array with a batch axis, gives a list too.
    Keywords change the task's options for that call, as ``texts`` does for a model with prompts.
    Threads can share one.
    """

    def __init__(self, opened: OpenBundle) -> None:
        self.bundle = opened.bundle
        self._adapter = opened.adapter
        self._registry = opened.registry
        self.bundle.require_whole()
        if self.bundle.failed:
            note(f"{self.bundle.path} has FAILED verification. Its results may be wrong.")
        self._runner = opened.start()
        self._session = opened.session(self._runner)

    def __call__(self, inputs: Any, **options: Any) -> Any:
        if not isinstance(inputs, list | tuple):
            if self._adapter.frames(inputs) is not None:
                return list(self.stream(inputs, **options))
            return self([inputs], **options)[0]
        adapter, step = self._adapter_for(options), self._session.batch_size
        results: list[Any] = []
        for start in range(0, len(inputs), step):
            items = inputs[start : start + step]
            results += self._results(adapter, [_prepared(adapter, item) for item in items])
        return results

    def stream(self, frames: Any, **options: Any) -> Iterator[Any]:
        """A result for each frame, in order and in fixed memory.

        Another thread reads and resizes the next frames while the model runs. If that fails, the
        error comes after the results of all earlier frames.

        Args:
            frames: A video's path, an array with a batch axis, or any iterable of inputs.
            options: As for a call.
        """
        adapter = self._adapter_for(options)
        if (items := adapter.frames(frames)) is None:
            is_one = isinstance(frames, str | bytes | bytearray | Mapping) or hasattr(
                frames, "shape"
            )
            if is_one or not isinstance(frames, Iterable):
                raise RequestError(
                    f"This {type(frames).__name__} is not a video, or a series of inputs.",
                    f"For one {adapter.item_name}, call the predictor itself.",
                )
            items = frames
        return self._streamed(adapter, (_prepared(adapter, item) for item in items))

    def _streamed(self, adapter: Adapter, prepared: Iterable[_Prepared]) -> Iterator[Any]:
        with closing(read_ahead(prepared, self._session.batch_size)) as batches:
            for batch in batches:
                yield from self._results(adapter, batch)

    def _adapter_for(self, options: Mapping[str, Any]) -> Adapter:
        if options and (request := self._registry.request("load", options)).given:
            return self._adapter.with_options(request)
        return self._adapter

    def _results(self, adapter: Adapter, batch: Sequence[_Prepared]) -> Iterator[Any]:
        samples, feeds = zip(*batch, strict=True)
        return map(adapter.filtered, map(adapter.interpret, self._session.run(feeds), samples))

    def close(self) -> None:
        """Free the runtime's memory now."""
        self._runner.close()

    def __enter__(self) -> Predictor:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _prepared(adapter: Adapter, item: Any) -> _Prepared:
    sample = adapter.prepare(item)
    return sample, adapter.feed(sample)


def load(
    bundle: str | os.PathLike[str],
    backend: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> Predictor:
    """Open a bundle for prediction.

    Args:
        bundle: What a conversion wrote.
        backend: One of the bundle's backends. The default is its first.
        threads: The number of CPU threads. The default is the runtime's.
        options: The options of its task and backend, as ``convert run`` takes them.
    """
    with stage("open"):
        keywords = {"backend": backend, "threads": threads, **options}
        return Predictor(open_bundle(load_plugins(), bundle, "load", keywords))


@dataclass(frozen=True)
class OpenBundle:
    """A bundle, with the records that read it and the backends that a command asked for."""

    registry: Registry
    bundle: Bundle
    task: Task
    adapter: Adapter
    contract: Contract | None
    #: Their requests hold the user's options over those that were stored.
    targets: Sequence[Target]

    def start(self) -> Runner:
        """Load the model on the first target."""
        target = self.targets[0]
        with stage("open", target.backend.name):
            if not (availability := target.backend.availability(target.request)).can_run:
                raise UnavailableError(availability.detail, availability.fix)
            return target.open()

    @contextmanager
    def network(self, backend: Backend, request: Request) -> Iterator[Session]:
        """The bundle's raw FP32 network, on a ``backend`` that runs ONNX files as they are."""
        manifest = self.bundle.manifest
        assert manifest.network
        file = Artifact(self.bundle.file(manifest.network), self.bundle.path, axes=manifest.axes)
        with closing(backend.open(file, request)) as runner:
            yield Session(runner, manifest, None)

    def session(self, runner: Runner) -> Session:
        session = Session(runner, self.bundle.manifest, self.contract)
        self.adapter.use_model(session.run_all)
        return session


def open_bundle(
    registry: Registry,
    path: str | os.PathLike[str],
    command: str,
    options: Mapping[str, Any],
    every_backend: bool = False,
) -> OpenBundle:
    """Read the bundle at ``path`` with the ``options`` of a ``command``. No runtime is started.

    Its target is the backend that the options name, or else the first, or ``every_backend``.
    """
    request, bundle = registry.request(command, options), Bundle(path)
    manifest, wanted = bundle.manifest, request.read(RuntimeOptions).backend
    stored = [info for info in manifest.backends if wanted in (None, info.name)]
    if not stored:
        names = ", ".join(info.name for info in manifest.backends)
        fix = f"Convert the bundle itself with --backend {wanted}."
        raise RequestError(f"{bundle.path} was made for {names}, not {wanted}.", fix)
    tuned = {"threads": manifest.tuning.threads} if manifest.tuning else {}
    targets, model, precision = [], bundle.model, manifest.precision
    for info in stored if every_backend else stored[:1]:
        folder = model.parent if bundle.single_file else model.parent / info.name
        files = Artifact(model, folder, precision, manifest.axes, info.built, info.prepared_only)
        own = replace(request, inherited=stored_options(registry, info, request) | tuned)
        targets.append(Target(registry.get(Backend, info.name), own, files, info.tensors))
    task = registry.get(Task, manifest.task)
    records = [task, *(target.backend for target in targets)]
    registry.refuse_unread(request, command, records, f"this bundle (task {task.name})")
    contract = registry.get(Contract, manifest.contract) if manifest.contract else None
    return OpenBundle(registry, bundle, task, adapter_of(task, bundle, request), contract, targets)


def adapter_of(task: Task, bundle: Bundle, request: Request) -> Adapter:
    try:
        adapter = task.adapter(bundle.manifest.description, bundle.manifest.labels, request)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnavailableError(
            f"The installed {task.name} task does not understand the bundle's "
            f"description.{'.'.join(map(str, first['loc']))} ({first['msg']}).",
            "Upgrade graphport, or convert the source again with this version.",
        ) from error
    adapter.use_assets(bundle.asset)
    return adapter


class Session:
    """Runs samples through a runner in batches, and reads a contract's outputs as the task's."""

    def __init__(
        self,
        runner: Runner,
        interface: Interface,
        contract: Contract | None,
        taps: Sequence[str] = (),
    ) -> None:
        self._runner = runner
        self._interface = interface
        self._contract = contract
        self._taps = taps
        self._turn = nullcontext() if getattr(runner, "thread_safe", False) else threading.Lock()

    @property
    def batch_size(self) -> int:
        """How many samples are best run at once."""
        return self._interface.batch.clamp(_LARGEST_BATCH) if self._interface.batch else 1

    def run(self, feeds: Sequence[Tensors]) -> list[Tensors]:
        """The outputs of samples that fit one batch, or that differ in shape."""
        batch = self._interface.batch
        if batch is None:
            return [self._run_graph(feed) for feed in feeds]
        if len(set(map(shapes_of, feeds))) > 1:
            return [self.run([feed])[0] for feed in feeds]
        outputs = self._run_graph(stacked(feeds, self._interface))
        if len(feeds) == batch.low == 1:
            return [outputs]
        return [
            {name: array[row : row + 1] for name, array in outputs.items()}
            for row in range(len(feeds))
        ]

    def run_all(self, feeds: Sequence[Tensors]) -> list[Tensors]:
        """The outputs of any number of samples."""
        step = self.batch_size
        batches = (feeds[at : at + step] for at in range(0, len(feeds), step))
        return [each for batch in batches for each in self.run(batch)]

    def _run_graph(self, feeds: Tensors) -> Tensors:
        with self._turn:
            if self._contract is None:
                return self._runner.run(feeds)
            outputs = self._runner.run(under_file_names(feeds, self._interface))
        delivered = {spec.name: outputs[spec.name] for spec in self._interface.outputs}
        read = self._contract.read(delivered, feeds, self._interface.description)
        return {**read, **{tap: outputs[tap] for tap in self._taps if tap in outputs}}


def shapes_of(tensors: Tensors) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in tensors.values())


def stacked(feeds: Sequence[Tensors], interface: Interface) -> Tensors:
    """One batch of ``feeds``. The last is repeated where ``interface`` takes no fewer."""
    import numpy as np

    filled = [*feeds, *[feeds[-1]] * (interface.batch.low - len(feeds) if interface.batch else 0)]
    if len(filled) == 1:
        return filled[0]
    return {name: np.concatenate([feed[name] for feed in filled]) for name in feeds[0]}


def under_file_names(feeds: Tensors, interface: Interface) -> Tensors:
    """The ``feeds`` under the input names of ``interface``, which a contract may have changed."""
    return dict(zip((spec.name for spec in interface.inputs), feeds.values(), strict=True))
