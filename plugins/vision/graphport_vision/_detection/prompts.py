"""Detection's plan and adapter, with the second input of models that take texts at run time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from graphport.plugin import (
    Adapter,
    Axis,
    Capabilities,
    Case,
    Extent,
    Model,
    NetworkReference,
    Observation,
    Plan,
    Request,
    RequestError,
    Runner,
    Tensors,
    TensorSpec,
    open_graph,
    read_arrays,
)
from graphport_vision._description import Array
from graphport_vision._detection import PromptLimitOptions, PromptOptions, plan as detection
from graphport_vision._detection.description import Detector, DetectorTrace, Prompts
from graphport_vision._detection.rows import RowsAdapter
from graphport_vision._detection.task import DetectionAdapter
from graphport_vision._names import TEXT_FEATURES, TEXTS
from graphport_vision.prompts import (
    ClipTokenizer,
    read_features,
    read_texts,
    require_one_each,
    unit_length,
)

# Of several lengths, so that an encoder that is right at the traced one alone fails.
_CHECKED_TEXTS = ("cat", "a man's red T-shirt, size 42", "café au lait", "")

_AT_ONCE = 64
_LISTS_REMEMBERED = 32


def plan(model: Model, request: Request, batch: Extent | None, capabilities: Capabilities) -> Plan:
    """A detector's plan, with the text features if it takes them."""
    planned = detection.plan(model, request, batch, capabilities)
    detector = Detector.model_validate(planned.description)
    prompts, asked = detector.prompts, request.read(PromptLimitOptions).max_texts
    if prompts is None:
        if asked:
            raise RequestError(
                "--max-texts does not apply: this model takes no texts at run time.",
                "Leave it out, or add --runtime-texts.",
            )
        return planned
    most, own = asked or prompts.most, len(model.labels)
    if most and most < own:
        raise RequestError(
            f"--max-texts is {most}, and the bundle's own texts are {own}.",
            "Raise it, or give fewer with --texts.",
        )
    extent = Extent(1 + prompts.padding, most and most + prompts.padding)
    traced = extent.clamp(max(2, own + prompts.padding))  # exporters take 1 for a constant
    other = extent.clamp(traced + 3)
    axis = Axis(extent=extent, traced=traced, others=(extent.low if other == traced else other,))
    spec = TensorSpec(
        name=TEXT_FEATURES,
        dtype="float32",
        shape=(planned.inputs[0].shape[0], TEXTS, prompts.width),
        meaning="a row of length 1 for each text"
        + (", and last the padding prompt's" if prompts.padding else ""),
    )
    detector = detector.model_copy(update={"prompts": prompts.model_copy(update={"most": most})})
    return replace(
        planned,
        description=detector.as_json(),
        inputs=(*planned.inputs, spec),
        axes={**planned.axes, TEXTS: axis},
        settings={**planned.settings, "max_texts": most},
    )


def adapter(description: Mapping[str, Any], labels: Sequence[str], request: Request) -> Adapter:
    """The detection task's adapter."""
    if description.get("prompts"):
        return PromptedAdapter(description, labels, request)
    if request.read(PromptOptions).model_fields_set:
        raise RequestError(
            "This bundle's classes are fixed, so it takes no texts.",
            "Leave them out, or convert an open-vocabulary checkpoint with --runtime-texts.",
        )
    kind = RowsAdapter if description["decoding"].get("rows") else DetectionAdapter
    return kind(description, labels, request)


class PromptedAdapter(DetectionAdapter):
    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        super().__init__(description, labels, request)
        assert self.model.prompts
        self._prompts = self.model.prompts
        #: None for the bundle's own texts.
        self._features: Array | None = None

    def use_assets(self, locate: Callable[[str], Path]) -> None:
        self._encoder = TextEncoder(self._prompts, locate, self._request.threads)
        self._choose(self._request.read(PromptOptions))

    def with_options(self, request: Request) -> Adapter:
        if others := request.given.keys() - PromptOptions.model_fields.keys():
            return super().with_options(Request({name: request.given[name] for name in others}))
        changed = copy.copy(self)
        changed._choose(request.read(PromptOptions))
        return changed

    def prepare(self, item: Any) -> Tensors:
        features = self._encoder.stored if self._features is None else self._features
        return {**super().prepare(item), TEXT_FEATURES: features}

    def feed(self, sample: Tensors) -> Tensors:
        return {**super().feed(sample), TEXT_FEATURES: sample[TEXT_FEATURES][None]}

    def pictures(
        self, cases: Sequence[tuple[str, Tensors, Tensors, Tensors]]
    ) -> Sequence[tuple[str, bytes, bytes]]:
        """Only the first case has the bundle's own texts."""
        return super().pictures(cases[:1])

    def cases(self, plan: Plan, request: Request) -> Sequence[Callable[[], Case]]:
        makers = super().cases(plan, request)
        return [partial(self._with_texts, make, turn) for turn, make in enumerate(makers)]

    def trace(self, reference: Any, case: Case) -> DetectorTrace:
        if not isinstance(reference, NetworkReference):
            reference = partial(reference, features=case.sample[TEXT_FEATURES])
        return super().trace(reference, case)

    def expect(self, reference: Any, case: Case) -> Observation:
        encoder = self._encoder if isinstance(reference, NetworkReference) else reference
        return _after_texts(super().expect(reference, case), case.sample, encoder.encode)

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        return _after_texts(super().observe(outputs, probed, sample), sample, self._encoder.encode)

    def _choose(self, options: PromptOptions) -> None:
        texts = None if options.texts is None else read_texts(options.texts)
        if texts and texts.padded and not self._prompts.padding:
            raise RequestError(
                "The texts end with a padding prompt, and this bundle takes none.",
                "Remove the blank entry, or convert the checkpoint with --add-padding.",
            )
        if path := options.text_embeddings:
            features = unit_length(read_features(path, self._prompts.width), path)
            if texts:
                require_one_each(texts, len(features), str(path))
            names = texts.names if texts else tuple(map(str, range(len(features))))
        elif texts:
            names, features = texts.names, self._encoder.encode(texts.names)
        else:
            return
        if self._prompts.most and len(names) > self._prompts.most:
            raise RequestError(
                f"There are {len(names)} texts, and this bundle takes up to {self._prompts.most}.",
                "Give fewer, or convert the checkpoint with a higher --max-texts.",
            )
        self.labels, self._features = names, self._padded(features[: len(names)])

    def _padded(self, features: Array) -> Array:
        if not self._prompts.padding:
            return features
        return np.concatenate([features, self._encoder.stored[-1:]])

    def _with_texts(self, make: Callable[[], Case], turn: int) -> Case:
        """The bundle's own texts, or others: as many, so that they share a batch, fewer or more."""
        case = make()
        own = self._encoder.stored[: len(self.labels)]
        features = own
        if turn and case.keep:
            count = {2: 1, 3: len(own) + 3}.get(turn, len(own))
            shape = (min(count, self._prompts.most or count), self._prompts.width)
            features = np.random.default_rng(turn).standard_normal(shape, np.float32)
            features /= np.linalg.norm(features, axis=1, keepdims=True)
        sample = {**case.sample, TEXT_FEATURES: self._padded(features)}
        if not turn and self._prompts.encoder:
            sample["texts"] = np.array(_CHECKED_TEXTS)
        return replace(case, name=f"{case.name} with {len(features)} texts", sample=sample)


def _after_texts(
    seen: Observation, sample: Tensors, encode: Callable[[tuple[str, ...]], Array]
) -> Observation:
    if "texts" not in sample:
        return seen
    encoded = {TEXT_FEATURES: encode(tuple(sample["texts"].tolist()))}
    return replace(seen, tensors={"text encoder": encoded, **seen.tensors})


class TextEncoder:
    """Opens its files on first use: the encoder is several times the detector's size."""

    def __init__(
        self, prompts: Prompts, locate: Callable[[str], Path], threads: int | None
    ) -> None:
        self._prompts = prompts
        self._locate = locate
        self._threads = threads
        self.encode = lru_cache(_LISTS_REMEMBERED)(self._encode)

    @cached_property
    def stored(self) -> Array:
        """The features of the bundle's own texts, and last the padding prompt's if it has one."""
        return np.asarray(read_arrays(self._locate(self._prompts.features)))

    def _encode(self, texts: Sequence[str]) -> Array:
        chunks = [
            self._tokenizer(texts[start : start + _AT_ONCE])
            for start in range(0, len(texts), _AT_ONCE)
        ]
        outputs = (self._runner.run({"tokens": tokens}) for tokens in chunks)
        return np.concatenate([each["text_features"] for each in outputs])

    @cached_property
    def _tokenizer(self) -> ClipTokenizer:
        merges = self._file(self._prompts.merges).read_text(encoding="utf-8")
        return ClipTokenizer(merges, self._prompts.context)

    @cached_property
    def _runner(self) -> Runner:
        return open_graph(self._file(self._prompts.encoder), self._threads)

    def _file(self, name: str | None) -> Path:
        if name is None:
            raise RequestError(
                "This bundle has no text encoder, since its checkpoint had no text tower.",
                "Give the texts' features with --text-embeddings.",
            )
        return self._locate(name)
