"""Values as literals of a program. It is the only way by which a bundle's text enters one."""

from __future__ import annotations

import json
from collections.abc import Mapping


def literal(value: object, language: str) -> str:
    if isinstance(value, str):
        if language == "python":  # JSON's escapes are Python's too, but for pairs of surrogates
            return json.dumps(value) if value.isascii() else ascii(value)
        return json.dumps(value) if language == "javascript" else _cpp_text(value)
    if isinstance(value, bool):
        return str(value) if language == "python" else str(value).lower()
    if isinstance(value, int | float):
        return repr(int(value) if float(value).is_integer() and abs(value) < 2**31 else value)
    if isinstance(value, Mapping):
        pairs = (": ".join(literal(each, language) for each in pair) for pair in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        inner = ", ".join(literal(each, language) for each in value)
        return f"[{inner}]" if language in ("python", "javascript") else f"{{{inner}}}"
    raise TypeError(f"a template prints {value!r}, which has no literal")


def _cpp_text(text: str) -> str:
    """UTF-8. An octal escape ends after three digits, and "??" can start a trigraph."""
    data = text.replace("\0", "").encode(errors="replace")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in data)
    return f'"{"".join(plain)}"'
