"""``--cfg-options KEY=VALUE``."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from graphport.plugin import RequestError, note
from graphport_mmconfig._limits import MAX_DEPTH
from graphport_mmconfig._refusal import RefusalError

_CLOSERS = {"[": "]", "(": ")"}
_INDEX = re.compile(r"-?[0-9]{1,9}")


def apply_override(config: dict[str, Any], override: str) -> None:
    """Set one dotted key of ``config``."""
    key, equals, text = override.partition("=")
    path = key.strip().split(".")
    try:
        if not equals or len(path) > MAX_DEPTH or not all(_is_key(part) for part in path):
            raise RefusalError(
                "this is not KEY=VALUE",
                "Join keys and list indices with dots, as in test_pipeline.1.scale=640,640.",
            )
        _replace(config, path, 0, _parse_value(text))
    except RefusalError as refusal:
        raise RequestError(f"--cfg-options {override!r}: {refusal.cause}.", refusal.fix) from None


def _is_key(part: str) -> bool:
    return bool(part) and "[" not in part


def _replace(holder: Any, path: list[str], depth: int, value: object) -> Any:
    """``holder`` with ``value`` put at ``path[depth:]``. Only tuples are rebuilt."""
    if depth == len(path):
        return value
    part, place = path[depth], ".".join(path[:depth])
    index = int(part) if _INDEX.fullmatch(part) else None
    if isinstance(holder, dict):
        key = index if index is not None and index in holder else part
        if key in holder:
            holder[key] = _replace(holder[key], path, depth + 1, value)
        else:
            note(f"--cfg-options adds {'.'.join(path)}, which the config does not have.")
            for inner in reversed(path[depth + 1 :]):
                value = {inner: value}
            holder[key] = value
        return holder
    if not isinstance(holder, list | tuple):
        raise RefusalError(f"{place} is {holder!r}, which has no {part!r}", "Check the key.")
    if index is None or not -len(holder) <= index < len(holder):
        raise RefusalError(
            f"{place} is a list of length {len(holder)}, which has no item {part!r}",
            "Give an index that is in the list; the first is 0.",
        )
    items = list(holder)
    items[index] = _replace(items[index], path, depth + 1, value)
    return type(holder)(items)


def _parse_value(text: str) -> object:
    text = text.strip()
    if len(text) > 1 and text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1:
        text = text[1:-1]
    parts = _split(text)
    if len(parts) > 1:
        return _parse_items(parts)
    if text and _CLOSERS.get(text[0]) == text[-1]:
        items = _parse_items(_split(text[1:-1]))
        return tuple(items) if text[0] == "(" else items
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return None if text == "None" else text


def _parse_items(parts: list[str]) -> list[object]:
    return [_parse_value(part) for part in (parts if parts[-1].strip() else parts[:-1])]


def _split(text: str) -> list[str]:
    """Cut at the commas that are outside all brackets."""
    unpaired = RefusalError("its brackets do not pair up", "Close each bracket that is opened.")
    parts = [""]
    awaited: list[str] = []
    for character in text:
        if character == "," and not awaited:
            parts.append("")
            continue
        parts[-1] += character
        if character in _CLOSERS:
            awaited.append(_CLOSERS[character])
        elif character in _CLOSERS.values() and (not awaited or awaited.pop() != character):
            raise unpaired
        if len(awaited) > MAX_DEPTH:
            raise RefusalError(f"it is nested over {MAX_DEPTH} deep", "Check the value.")
    if awaited:
        raise unpaired
    return parts
