"""Reading numpy's files as data, and never more of them than the limit."""

from __future__ import annotations

import math
import zipfile
from pathlib import Path
from typing import IO, Any

from graphport._errors import RequestError, brief
from graphport._inputs import depends_on
from graphport._limits import limit_tensors
from graphport._strays import refuse_failed_download


def read_arrays(path: Path) -> Any:
    """The array of an .npy file, or those of an .npz file by name. Pickles are refused."""
    import numpy as np

    depends_on(path)
    try:
        with path.open("rb") as file:
            limit_tensors(_declared_bytes(file), f"The arrays of {path}")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib and numpy's parser each have errors of their own
        refuse_failed_download(path)
        raise RequestError(
            f"{path} holds no arrays of numbers. {brief(error)}",
            "Check the path, and write the file with numpy.save or numpy.savez.",
        ) from error


def _declared_bytes(file: IO[bytes]) -> int:
    zipped = file.read(2) == b"PK"
    file.seek(0)
    if not zipped:
        return _array_bytes(file)
    with zipfile.ZipFile(file) as archive:
        total = 0
        for entry in archive.infolist():
            with archive.open(entry) as member:
                total += max(_array_bytes(member), entry.file_size)
        return total


def _array_bytes(file: IO[bytes]) -> int:
    from numpy.lib import format

    old = format.read_magic(file) == (1, 0)
    shape, _, dtype = (format.read_array_header_1_0 if old else format.read_array_header_2_0)(file)
    return int(abs(math.prod(shape)) * max(dtype.itemsize, 1))
