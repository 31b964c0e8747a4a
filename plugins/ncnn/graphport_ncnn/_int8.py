"""Writing INT8 layers into pnnx's files. ncnn's own tools for that are in none of its wheels."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import ncnn
import numpy as np

from graphport.plugin import GraphportError
from graphport_onnx.dequantizing import Int8Layer

#: Weights start with a word that names their type.
_FP32, _INT8 = bytes(4), struct.pack("<I", 0x000D4B38)
#: Parameter 8 of these layers says that scales follow their bias.
_KINDS = ("Convolution", "ConvolutionDepthWise", "InnerProduct")


def quantize(lines: list[str], data: bytes, layers: Sequence[Int8Layer]) -> tuple[list[str], bytes]:
    """The ``lines`` of the param file and the ``data`` of the bin file, with ``layers`` in INT8.

    pnnx renames and reorders layers, so each is found by its weights.
    """
    left, lines, parts = list(layers), list(lines), list(_parts(lines, data))
    for number, (line, part) in enumerate(zip(lines, parts, strict=True)):
        fits = (part.startswith(_FP32 + each.weights.tobytes()) for each in left)
        place = next((place for place, holds in enumerate(fits) if holds), None)
        if line.split()[0] in _KINDS and place is not None:
            lines[number], parts[number] = f"{line} 8=1", _stored(left.pop(place), line, part)
    if left:
        raise GraphportError(
            f"pnnx has changed the layer that makes {left[0].output!r}, so it cannot be quantized.",
            "Leave that layer in FP32 with --keep-float.",
        )
    return lines, b"".join(parts)


def _stored(layer: Int8Layer, line: str, part: bytes) -> bytes:
    rows = layer.weights.reshape(len(layer.weights), -1)
    scales = layer.scales
    groups = int(dict(word.split("=") for word in line.split() if "=" in word).get("7", 0))
    if groups:  # which share a scale
        scales = scales.reshape(groups, -1).max(1)
    integers = np.rint(rows / scales.repeat(len(rows) // len(scales))[:, None]).astype(np.int8)
    padding, bias = bytes(-integers.size % 4), part[len(_FP32) + rows.nbytes :]
    # ncnn multiplies by its scales, where ONNX divides.
    factors = (1 / np.append(scales, layer.before.scale)).astype("<f4")
    return b"".join([_INT8, integers.tobytes(), padding, bias, factors.tobytes()])


class _Counter(ncnn.DataReaderFromEmpty):  # type: ignore[misc]
    """Gives zeros, which stand for FP32 weights, and counts them."""

    place = 0

    def read(self, buffer: Any, size: int) -> int:
        self.place += size
        return int(super().read(buffer, size))


def _parts(lines: Sequence[str], data: bytes) -> Iterator[bytes]:
    """The bytes of each layer. Only the layer itself knows how many it has."""
    counter = _Counter()
    for line in lines:
        _, _, inputs, outputs, *rest = line.split()
        sources = dict.fromkeys(rest[: int(inputs)])
        feeding = [f"Input {blob} 0 1 {blob}" for blob in sources]
        counts = f"{len(sources) + 1} {len(sources) + int(outputs)}"
        net, start = ncnn.Net(), counter.place
        net.load_param_mem("\n".join(["7767517", counts, *feeding, line, ""]))
        net.load_model(counter)
        yield data[start : counter.place]
