"""``report.html``: what was checked, on one page. All text goes through the template's escaping."""

from __future__ import annotations

import json
from base64 import b64encode
from functools import cache
from pathlib import Path

import jinja2

from graphport.plugin import Adapter, Manifest, Registry, Verdict, Verification

_REPORT = "report.html"


def write_report(
    registry: Registry, folder: Path, manifest: Manifest, adapter: Adapter, found: Verification
) -> list[str]:
    backend, examples = next(iter(found.examples.items()), (None, ()))
    pictures = [
        (title, *(b64encode(jpeg).decode() for jpeg in sides))
        for title, *sides in (adapter.pictures(examples) if examples else ())
    ]
    page = _template().render(
        m=manifest,
        verdict=Verdict(manifest.checks, manifest.assumptions),
        pictures=pictures,
        drawn_by=backend,
    )
    (folder / _REPORT).write_text(page, encoding="utf-8", errors="replace", newline="\n")
    return [_REPORT]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["plain"] = _plain
    return environment.from_string(Path(__file__).with_name(_REPORT).read_text(encoding="utf-8"))


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
