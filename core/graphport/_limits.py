"""Bounds on what a file or an option may ask for. They lie far above real use."""

from __future__ import annotations

from graphport._errors import RequestError

_GIB = 2**30
MOST_TENSOR_BYTES = 4 * _GIB
MOST_TEXT_BYTES = 2 * _GIB
MOST_MANIFEST_BYTES = 2**26
MOST_RECIPE_BYTES = 2**21


def limit_tensors(nbytes: int, what: str) -> None:
    """Refuse tensors of over 4 GiB, before they are made. ``what`` starts the sentence."""
    if nbytes > MOST_TENSOR_BYTES:
        raise RequestError(
            f"{what} would take {min(nbytes, 2**90) / _GIB:,.1f} GiB, "
            f"over the limit of {MOST_TENSOR_BYTES // _GIB} GiB.",
            "Check the file, and the size and batch that were asked for.",
        )
