"""What each release of TensorRT takes. It can be asked with none installed."""

from __future__ import annotations

import re
from dataclasses import dataclass

from graphport.plugin import Capabilities, RequestError

MAX_TOP_K = 3840
PLUGIN_DOMAIN = "TRT"
_OLDEST = (8, 6)

#: Standard operators that no release up to 11.0 has, by NVIDIA's tables.
_UNSUPPORTED = """
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence ConvInteger Det DynamicQuantizeLinear ImageDecoder MatMulInteger
    MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit
    TfIdfVectorizer Unique
"""
#: Operators by the last release that is known to lack them.
_LACKING_UP_TO = {
    (8, 6): "CastLike Gelu Hardmax Mish",
    (10, 0): "Attention BlackmanWindow DeformConv HammingWindow HannWindow RMSNormalization "
    "RotaryEmbedding STFT TensorScatter",
    (10, 15): "Swish",
    (11, 1): "DFT",
}
_HIGHEST_OPSET: dict[tuple[int, ...], int] = {(8, 6): 17, (10, 0): 20}


@dataclass(frozen=True)
class Target:
    """A release, or as much of its number as is known."""

    rtx: bool
    version: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Target:
        """Read ``10.3``, ``rtx`` or ``rtx-1.7``."""
        target = cls(text.startswith("rtx"), tuple(map(int, re.findall("[0-9]+", text)[:4])))
        if not target.rtx and target._release < _OLDEST:
            raise RequestError(f"{target} is not supported.", "Use 8.6 or later.")
        return target

    @property
    def module(self) -> str:
        return "tensorrt_rtx" if self.rtx else "tensorrt"

    @property
    def text(self) -> str:
        """As ``parse`` reads it."""
        number = ".".join(map(str, self.version))
        return f"rtx-{number}".rstrip("-") if self.rtx else number

    def __str__(self) -> str:
        return f"TensorRT{'-RTX' * self.rtx} {'.'.join(map(str, self.version))}".rstrip()

    def covers(self, other: Target) -> bool:
        return self.rtx == other.rtx and other.version[: len(self.version)] == self.version

    @property
    def data_dependent(self) -> frozenset[str]:
        """Operators that it parses, and cannot build since their shapes depend on the data."""
        return frozenset({"NonMaxSuppression", "NonZero"} if self.rtx else ())

    def lacks(self, operator: str) -> bool:
        """By the tables. An installed release is better asked itself."""
        later = (names for last, names in _LACKING_UP_TO.items() if self._release <= last)
        return (
            operator
            in " ".join([_UNSUPPORTED, *(["DFT DeformConv"] if self.rtx else later)]).split()
        )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            precisions=frozenset({"fp32", "fp16", "int8"}),
            max_opset=None if self.rtx else _HIGHEST_OPSET.get(self._release),
            # RoiAlign is one of TensorRT's own plugins, and RTX comes without them.
            unsupported_operators=self.data_dependent | ({"RoiAlign"} if self.rtx else set()),
            avoided_operators=frozenset({"NonMaxSuppression"} if self._is_early else ()),
            # Any domain may be a plugin's. The check before the build looks for each.
            custom_domains=frozenset({"*"} if self.rtx else {"*", PLUGIN_DOMAIN}),
            max_top_k=MAX_TOP_K,
            symmetric_int8=True,
            float_bias=True,
            # Older parsers refuse a constant of int8.
            float_weights=not self.rtx,
        )

    @property
    def _is_early(self) -> bool:
        """Whether it may fail on the shapes after NonMaxSuppression, which follow the data."""
        return not self.rtx and self._release <= (10, 0)

    @property
    def _release(self) -> tuple[int, ...]:
        return (*self.version, 0, 0)[:2]
