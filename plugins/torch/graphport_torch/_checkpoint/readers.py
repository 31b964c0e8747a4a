"""The three file formats."""

from __future__ import annotations

import io
import mmap
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from graphport.plugin import note
from graphport_torch._checkpoint.formats import AS_MODULE, RefusalError, cut_short, no_weights
from graphport_torch._checkpoint.pickles import as_dict, parse, to_plain
from graphport_torch._checkpoint.tensors import (
    Storage,
    describe_tensor,
    find_state_dict,
    unsupported,
)

# numpy knows BF16 by name once ml_dtypes is imported, which `tensors` does.
_SAFETENSORS_DTYPE = re.compile(r"BOOL|[IU](8|16|32|64)|F(16|32|64)|BF16|C64")
# torch.save does not compress. A repacked archive is read, unless it grows like a zip bomb.
_MAX_COMPRESSION = 100


@dataclass(frozen=True)
class Contents:
    """What a file says about its weights, and the way to read them later."""

    shapes: dict[str, tuple[int, ...]]
    meta: dict[str, Any]
    read_arrays: Callable[[], dict[str, NDArray[Any]]]


def read_safetensors(path: Path) -> Contents:
    shapes = {}
    try:
        with safe_open(path, framework="np") as file:
            meta = file.metadata() or {}
            for key in sorted(file.keys()):
                header = file.get_slice(key)
                if not _SAFETENSORS_DTYPE.fullmatch(header.get_dtype()):
                    raise unsupported(key, f"has the type {header.get_dtype()}")
                shapes[key] = tuple(header.get_shape())
    except SafetensorError as error:
        if re.search(r"incomplete|header ?length", str(error), re.IGNORECASE):
            raise cut_short() from error
        raise
    if not shapes:
        raise no_weights()

    def read_arrays() -> dict[str, NDArray[Any]]:
        with safe_open(path, framework="np") as file:
            return {key: file.get_tensor(key) for key in shapes}

    return Contents(shapes, meta, read_arrays)


def read_zip(path: Path) -> Contents:
    return _contents(*parse_zip(path))


def parse_zip(path: Path) -> tuple[Any, Callable[[set[str]], dict[str, bytes]]]:
    """The format of torch 1.6 and later: a folder with a pickle, and a file per storage."""
    if not zipfile.is_zipfile(path):  # the index is at the end
        raise cut_short()
    with zipfile.ZipFile(path) as archive:
        records = _records(archive)
        if (
            sum(info.file_size for info in records.values())
            > _MAX_COMPRESSION * path.stat().st_size
        ):
            raise ValueError("it unpacks to an implausible size")
        if "byteorder" in records and archive.read(records["byteorder"]) == b"big":
            raise RefusalError(
                "was saved on a big-endian machine", "Load it with PyTorch here and save it again."
            )
        root = parse(io.BytesIO(archive.read(records["data.pkl"])), Storage.from_persistent_id)

    def read_storages(keys: set[str]) -> dict[str, bytes]:
        with zipfile.ZipFile(path) as archive:
            return {key: archive.read(records[f"data/{key}"]) for key in keys}

    return root, read_storages


def _records(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The entries of an archive that torch.save wrote, by their names inside its one folder."""
    records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in records:
        raise RefusalError(
            "is a zip archive that torch.save did not write",
            "If there is a checkpoint inside, unpack it and give that file.",
        )
    if "constants.pkl" in records:
        raise RefusalError(
            "is a TorchScript archive, which is a program",
            f"If you trust it, load it with torch.jit.load. {AS_MODULE}",
        )
    if not any(info.CRC for info in records.values()):
        note("The checkpoint was saved without checksums, so damage to it would go unseen.")
        for info in records.values():
            del info.CRC  # zipfile checks it only where it is present
    return records


def read_legacy(path: Path) -> Contents:
    return _contents(*parse_legacy(path))


def parse_legacy(path: Path) -> tuple[Any, Callable[[set[str]], dict[str, bytes]]]:
    """The format before torch 1.6: five pickles, then each storage after its element count."""
    storages: dict[str, Storage] = {}

    def persistent_load(identifier: Any) -> Any:
        if identifier[0] == "module":  # a class, saved along with its source text
            return identifier[1]
        storage = Storage.from_persistent_id(identifier)
        return storages.setdefault(storage.key, storage)

    # Unlike a file, a map does not allocate whatever length a damaged pickle asks to read.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            # The first three are a magic number, a version and facts about the writer's machine.
            *_, root, order = [parse(cast(IO[bytes], data), persistent_load) for _ in range(5)]
        except ValueError as error:
            if data.tell() == len(data):
                raise cut_short() from error
            raise
        spans = {}
        end = data.tell()
        for storage in (storages[key] for key in order if isinstance(key, str)):
            start = end + 8
            end = start + storage.nbytes
            if end > len(data):
                raise cut_short()
            count = int.from_bytes(data[start - 8 : start], "little")
            if count * storage.dtype.itemsize != storage.nbytes:
                raise ValueError(f"storage {storage.key} does not have the size declared for it")
            spans[storage.key] = slice(start, end)

    def read_storages(keys: set[str]) -> dict[str, bytes]:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return {key: data[spans[key]] for key in keys}

    return root, read_storages


def _contents(root: Any, read_storages: Callable[[set[str]], dict[str, bytes]]) -> Contents:
    """What the pickle of either torch format holds."""
    tensors = {key: describe_tensor(key, call) for key, call in find_state_dict(root).items()}
    meta = to_plain(as_dict((as_dict(root) or {}).get("meta")) or {})

    def read_arrays() -> dict[str, NDArray[Any]]:
        storages = {tensor.storage for tensor in tensors.values()}
        data = read_storages({storage.key for storage in storages})
        if any(len(data[storage.key]) != storage.nbytes for storage in storages):
            raise ValueError("a storage does not have the size declared for it")
        return {key: tensor.view(data[tensor.storage.key]) for key, tensor in tensors.items()}

    return Contents({key: tensor.shape for key, tensor in tensors.items()}, meta, read_arrays)
