"""Turning a parsed pickle into plain data."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from graphport_torch._checkpoint.pickles import Call, Placeholder, as_dict, as_key

# Numbers and text only: the bytes of any other kind of array may be taken for pointers.
_PLAIN_DTYPE = re.compile(r"[biufcSU][1-9]\d*")


def to_plain(root: Any) -> Any:
    """Built-in values and numpy arrays, with a placeholder for each object of another kind."""
    # Each node is converted once, so sharing cannot multiply the work and cycles end.
    converted: dict[int, Any] = {}

    def convert(node: Any) -> Any:
        if not isinstance(node, dict | list | tuple | Call):
            return node
        if id(node) not in converted:
            converted[id(node)] = Placeholder("circular reference")
            converted[id(node)] = rebuild(node)
        return converted[id(node)]

    def rebuild(node: Any) -> Any:
        if (entries := as_dict(node)) is not None:
            return {convert(key): convert(value) for key, value in entries.items()}
        match node:
            case list() | tuple():
                return type(node)(map(convert, node))
            case Call("builtins.set" | "builtins.frozenset"):
                members = node.args[0] if node.args else node.elements
                return frozenset(convert(as_key(member)) for member in members)
            case Call(elements=[_, *_]):
                return convert(node.elements)
        value = _from_numpy(node) if node.name.startswith("numpy.") else _bytes(node)
        return Placeholder(node.name) if value is None else value

    return convert(root)


def _bytes(node: Any) -> bytes | None:
    match node:
        case bytes() | bytearray():
            return bytes(node)
        # Protocol 2 has no bytes: Python 3 writes a call that encodes text, Python 2 the text.
        case Call("_codecs.encode", (str(text), "latin1")) | str(text):
            return text.encode("latin1")
        case Call("builtins.bytes" | "builtins.bytearray", ()):
            return b""
        case Call("builtins.bytearray", (content,)):
            return _bytes(content)
    return None


def _dtype(node: Any) -> np.dtype[Any] | None:
    match node:
        case Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" as byte_order, *_)):
            return np.dtype(byte_order + code) if _PLAIN_DTYPE.fullmatch(code) else None
    return None


def _from_numpy(call: Call) -> Any:
    """A dtype, array or number, built from bytes and never by numpy's own unpickling."""
    match call.name.rpartition(".")[2], call.args, call.state:
        case "scalar", (dtype, data), _:
            array = _array(data, dtype, (), "C")
            return None if array is None else array.item()
        case "_reconstruct", _, (_, shape, dtype, fortran, data):
            return _array(data, dtype, shape, "F" if fortran else "C")
        case "_frombuffer", (data, dtype, shape, order), _:
            return _array(data, dtype, shape, order)
    return _dtype(call)


def _array(data_node: Any, dtype_node: Any, shape: Any, order: Any) -> Any:
    data, dtype = _bytes(data_node), _dtype(dtype_node)
    if data is None or dtype is None:
        return None
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy()
