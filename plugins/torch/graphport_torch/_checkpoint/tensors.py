"""The tensors in a parsed pickle: where their data lies, and which of them are the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from graphport.plugin import install_line, note
from graphport_torch._checkpoint.formats import AS_MODULE, RefusalError, first_few, no_weights
from graphport_torch._checkpoint.pickles import Call, Placeholder, as_dict

# Keyed by the names of torch's storage classes, and of its dtypes that have no such class.
_DTYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
    "ComplexFloatStorage": np.complex64,
    "ComplexDoubleStorage": np.complex128,
    "UntypedStorage": np.uint8,
    "uint16": np.uint16,
    "uint32": np.uint32,
    "uint64": np.uint64,
    # Quantized weights are refused, but their storages may lie between those that are wanted.
    "QInt32Storage": np.int32,
    "QInt8Storage": np.int8,
    "QUInt8Storage": np.uint8,
    "QUInt4x2Storage": np.uint8,
    "QUInt2x4Storage": np.uint8,
}
_UNSUPPORTED = {
    "_rebuild_sparse_tensor": "is sparse",
    "_rebuild_sparse_csr_tensor": "is sparse",
    "_rebuild_qtensor": "is quantized",
    "_rebuild_meta_tensor_no_storage": "is on the meta device and has no data",
}
# `Tensor.expand` makes a tensor larger than its storage. No real one grows by more than this.
_MAX_EXPANSION = 2**26


@dataclass(frozen=True)
class Storage:
    """A run of bytes in the file. Tensors may share one."""

    key: str
    dtype: np.dtype[Any]
    nbytes: int

    @classmethod
    def from_persistent_id(cls, identifier: Any) -> Storage:
        match identifier:
            # The fourth field is the device, which makes no difference to the bytes.
            case ("storage", Placeholder(kind), str(key), _, int(count), *view) if not any(view):
                dtype = _dtype(kind, f"storage {key}")
                return cls(key, dtype, count * dtype.itemsize)
        raise ValueError("a storage is not described as torch.save describes it")


@dataclass(frozen=True)
class Tensor:
    """A view that lies within its storage. The offset and strides count elements."""

    storage: Storage
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        numbers = (self.offset, *self.shape, *self.strides)
        if not all(isinstance(number, int) and 0 <= number < 2**60 for number in numbers):
            raise ValueError("a tensor has an impossible offset, size or stride")
        steps = zip(self.shape, self.strides, strict=True)
        last = self.offset + sum((size - 1) * stride for size, stride in steps)
        count, stored = math.prod(self.shape), self.storage.nbytes // self.dtype.itemsize
        if count and (last >= stored or count > stored + _MAX_EXPANSION):
            raise ValueError("a tensor is larger than its storage")

    def view(self, data: bytes) -> NDArray[Any]:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        width = self.dtype.itemsize
        strides = [stride * width for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * width, strides)


def is_tensor(node: Any) -> bool:
    prefixes = ("torch._utils._rebuild_", "torch._tensor._rebuild_")
    return isinstance(node, Call) and node.name.startswith(prefixes)


def describe_tensor(key: str, call: Call) -> Tensor:
    """The tensor that torch would make by this call."""
    function = call.name.rpartition(".")[2]
    match function, call.args:
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (Call() as data, *_):
            return describe_tensor(key, data)
        case "_rebuild_from_type" | "_rebuild_from_type_v2", (Placeholder(inner), _, args, _):
            return describe_tensor(key, Call(inner, args))
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *rest):
            dtype, flags = storage.dtype, rest[2:]
        case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, kind, *flags):
            dtype = _dtype(kind.name, key)
        case _:
            raise unsupported(key, _UNSUPPORTED.get(function, f"is made by {call.name}"))
    if any(flags):
        raise unsupported(key, "is a negated or conjugated view")
    return Tensor(storage, dtype, offset, tuple(shape), tuple(strides))


def unsupported(key: str, predicate: str) -> RefusalError:
    return RefusalError(
        f"holds a tensor that cannot be converted: {key} {predicate}",
        "Save the model's weights as ordinary dense tensors in float32, float16 or bfloat16.",
    )


def _dtype(name: str, key: str) -> np.dtype[Any]:
    scalar = _DTYPES.get(name.rpartition(".")[2])
    if scalar is None:
        raise unsupported(key, f"has the type {name}")
    dtype: np.dtype[Any] = np.dtype(scalar)
    return dtype


_USUAL_KEYS = (
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "module",
    "net",
    "network",
    "params",
    "weights",
)


def find_state_dict(root: Any) -> dict[str, Call]:
    """The tensors to load, by key."""
    entries = _named_entries(root)
    state = _choose(entries)
    if not state:
        if module := next(filter(_is_module, (root, *entries.values())), None):
            if module.name.startswith(("ultralytics.", "models.yolo.")):
                raise RefusalError(
                    f"is an Ultralytics model ({module.name}), and no loader for it is installed",
                    f"Install that: {install_line('ultralytics')}",
                )
            raise RefusalError(
                f"is a whole pickled model ({module.name}), which only its own code can load",
                "Export it to ONNX with its own tools, and convert that file. "
                f"Or load it with its own code. {AS_MODULE}",
            )
        raise no_weights()
    if others := [key for key, value in state.items() if not is_tensor(value) and key != "meta"]:
        note(f"Left out entries of the checkpoint that are not tensors: {first_few(others)}.")
    return {key: value for key, value in state.items() if is_tensor(value)}


def _choose(entries: dict[str, Any]) -> dict[str, Any]:
    """The state dict among these entries, or the entries themselves. Empty if there is none."""
    found = {key: _named_entries(value) for key, value in entries.items() if key != "meta"}
    found = {key: inner for key, inner in found.items() if _has_weights(inner)}
    usual = ["state_dict"] if "state_dict" in found else [k for k in found if k in _USUAL_KEYS]
    if not usual and any(map(_is_module, entries.values())):
        return {}  # what lies beside a whole model is not its weights
    bare = any(map(is_tensor, entries.values()))
    if not found:
        return entries if bare else {}
    candidates = usual or [*found, *(["the top level"] if bare else [])]
    if len(candidates) > 1:
        raise RefusalError(
            f"holds several sets of weights: {', '.join(candidates)}",
            "Save the one to convert by itself, or under the key `state_dict`.",
        )
    [chosen] = candidates
    if others := [key for key in found if key != chosen]:
        note(f"Took the checkpoint's weights from `{chosen}`; it also holds {first_few(others)}.")
    return _choose(found[chosen])


def _has_weights(entries: dict[str, Any]) -> bool:
    """Whether this is a state dict, or has one under a usual key."""
    nested = (_named_entries(entries.get(key)) for key in _USUAL_KEYS)
    return any(is_tensor(value) for level in (entries, *nested) for value in level.values())


def _named_entries(node: Any) -> dict[str, Any]:
    return {key: value for key, value in (as_dict(node) or {}).items() if isinstance(key, str)}


def _is_module(node: Any) -> bool:
    return isinstance(node, Call) and "_modules" in (as_dict(node.state) or {})
