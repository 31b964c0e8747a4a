"""A model about which only its tensors are known, as data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graphport.plugin import Axis, Tensors, TensorSpec, note
from graphport_onnx._nms_settings import Data, Selection

if TYPE_CHECKING:
    from numpy.typing import NDArray


class DetectionOutputs(Data):
    """Outputs that list detections. They are compared as such, since rounding can reorder rows."""

    #: [B, K, 5]: corners and a score.
    dets: str
    #: [B, K], with -1 in spare rows. Any further output of [B, K, ...] belongs to these rows.
    labels: str
    selection: Selection


class TensorModel(Data):
    """The description of a model whose task is "tensors"."""

    inputs: tuple[TensorSpec, ...]
    #: The axes that have been settled. Any other that ``inputs`` names is open.
    axes: dict[str, Axis] = {}  # noqa: RUF012
    #: The lowest and highest value of those inputs of which an example is known.
    ranges: dict[str, tuple[float, float]] = {}  # noqa: RUF012
    detections: DetectionOutputs | None = None


def image_axes(spec: TensorSpec) -> tuple[int, int] | None:
    """The axes of the height and the width, if the tensor looks like a batch of images.

    Args:
        spec: An input of a graph.
    """
    if len(spec.shape) != 4:
        return None
    if spec.shape[3] in (1, 3, 4) and spec.shape[1] not in (1, 3, 4):
        return 1, 2
    return (2, 3) if spec.shape[1] in (1, 3, 4) or isinstance(spec.shape[1], str) else None


def describe_tensors(
    inputs: Sequence[TensorSpec], example: Tensors | None = None
) -> dict[str, Any]:
    """The description of a model whose task is "tensors". Its reference is a ``NetworkReference``.

    Args:
        inputs: The graph's inputs. Axes with no usable name, such as "?", are given one.
        example: Values for them. The inputs that verification makes up keep to their range.
    """
    taken = {dim for spec in inputs for dim in spec.shape}
    named = []
    for spec in inputs:
        usual = dict(zip(image_axes(spec) or (), ("height", "width"), strict=False))
        shape = list(spec.shape)
        if image_axes(spec) == (2, 3) and isinstance(shape[1], str):
            note(f"The channels of {spec.name} are dynamic, and are assumed to be 3.")
            shape[1] = 3
        for index, dim in enumerate(shape):
            if isinstance(dim, str) and (not dim.isidentifier() or dim == "None"):
                name = "batch" if index == 0 else usual.get(index)
                if name is None or (index and name in taken):
                    name = f"{spec.name}_dim{index}"
                shape[index] = name
                taken.add(name)
        named.append(spec.model_copy(update={"shape": tuple(shape)}))
    ranges = {name: found for name, each in (example or {}).items() if (found := _range(each))}
    return TensorModel(inputs=tuple(named), ranges=ranges).as_json()


def _range(array: NDArray[Any]) -> tuple[float, float] | None:
    """A constant example, such as zeros, says little."""
    finite = array[abs(array.astype(float)) < float("inf")]
    if array.dtype.kind == "b" or not finite.size:
        return None
    low, high = float(finite.min()), float(finite.max())
    if low < high:
        return low, high
    return None if array.dtype.kind == "f" else (min(low, 0), max(high, 1))
