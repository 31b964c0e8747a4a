"""Reading checkpoints without torch, and without running anything that they hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphport.plugin import RequestError
from graphport_torch._checkpoint.formats import Format, identify, is_checkpoint, reading

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["Checkpoint", "is_checkpoint", "read_checkpoint"]

# Added to every key by DataParallel, DistributedDataParallel and torch.compile.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The weights in a checkpoint file, and what its writer recorded about them."""

    path: Path
    shapes: Mapping[str, tuple[int, ...]] = field(repr=False)
    meta: Mapping[str, Any] = field(repr=False)
    _read_weights: Callable[[], Mapping[str, NDArray[Any]]] = field(repr=False)

    @cached_property
    def weights(self) -> Mapping[str, NDArray[Any]]:
        """Read-only arrays under the keys of ``shapes``, read from the file on first use."""
        return self._read_weights()

    @property
    def config_text(self) -> str | None:
        """The config that mmcv or mmengine embedded, if there is one."""
        values = (self.meta.get("config"), self.meta.get("cfg"))
        return next((value for value in values if isinstance(value, str) and value), None)

    def below(self, prefix: str) -> Checkpoint:
        """The weights whose keys start with ``prefix``, without it."""

        def part(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}

        return Checkpoint(self.path, part(self.shapes), self.meta, lambda: part(self.weights))

    def renamed(self, names: Mapping[str, str]) -> Checkpoint:
        """The same weights, with new keys for those that ``names`` has."""

        def moved(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {names.get(key, key): value for key, value in entries.items()}

        return Checkpoint(self.path, moved(self.shapes), self.meta, lambda: moved(self.weights))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint without torch, and without running anything that it holds.

    Args:
        path: A file written by ``torch.save`` or safetensors, whatever its suffix.
    """
    # These import numpy, which `--help` should not wait for.
    from graphport_torch._checkpoint.readers import read_legacy, read_safetensors, read_zip

    readers = {
        Format.ZIP: read_zip,
        Format.LEGACY: read_legacy,
        Format.SAFETENSORS: read_safetensors,
    }
    reader = readers[identify(path)]
    file = path.absolute()  # the working directory may change before the weights are read
    with reading(path):
        revision = _revision(file)
        contents = reader(file)
    prefix = _wrapper_prefix(list(contents.shapes))

    def read_weights() -> dict[str, NDArray[Any]]:
        if not file.is_file() or _revision(file) != revision:
            raise RequestError(
                f"{path} changed while it was being read.",
                "If training is still writing to it, convert a copy.",
            )
        with reading(path):
            arrays = contents.read_arrays()
        for array in arrays.values():
            array.flags.writeable = False
        return {key.removeprefix(prefix): array for key, array in arrays.items()}

    shapes = {key.removeprefix(prefix): shape for key, shape in contents.shapes.items()}
    return Checkpoint(path, shapes, contents.meta, read_weights)


def _revision(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _wrapper_prefix(keys: list[str]) -> str:
    """What wrappers, however nested, put in front of every key. There must be a key."""
    prefix = ""
    while added := [p for p in _WRAPPER_PREFIXES if all(k.startswith(prefix + p) for k in keys)]:
        prefix += added[0]
    return prefix
