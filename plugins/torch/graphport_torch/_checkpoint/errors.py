"""Telling the user what is wrong with a checkpoint file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from graphport.plugin import RequestError, brief

FETCH_AGAIN = "Download or copy it again."
SAVE_STATE_DICT = (
    "Where the model's code is installed, save its weights with "
    "torch.save(model.state_dict(), PATH) and convert that file."
)


class RefusalError(Exception):
    """Says what a file is, in words that follow its name, and what to do about it."""

    def __init__(self, predicate: str, fix: str) -> None:
        super().__init__(predicate, fix)
        self.predicate = predicate
        self.fix = fix


def cut_short() -> RefusalError:
    return RefusalError("is cut short", f"{FETCH_AGAIN} Check that the disk is not full.")


def no_weights() -> RefusalError:
    return RefusalError("holds no named tensors", f"Check the path. {SAVE_STATE_DICT}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into a RequestError that names it."""
    try:
        yield
    except RefusalError as refusal:
        raise RequestError(f"{path} {refusal.predicate}.", refusal.fix) from refusal
    except MemoryError:
        raise
    except Exception as error:  # malformed bytes can make the parsers raise almost any type
        raise RequestError(f"{path} is damaged ({brief(error)}).", FETCH_AGAIN) from error


def first_few(items: Sequence[str], limit: int = 5) -> str:
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
