"""``convert compare``: its report, its page and its verdict."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from graphport import VerificationError
from graphport.plugin import Meter, Registry, RequestError, Shell, open_bundle, stage
from graphport_compare._measure import Comparison
from graphport_compare._plugin import CompareOptions

_PICTURED, _LISTED_CLASSES = 8, 10
#: How page.html starts. No other file is replaced.
_MARK = b'<!doctype html><meta name="generator" content="graphport compare">'


def main(shell: Shell, registry: Registry, /, old: str, new: str, **options: Any) -> None:
    with stage("compare", slow=True), ExitStack() as stack:
        request = registry.request("compare", options)
        own = request.read(CompareOptions)
        _require_free(own.page)
        first, second = (
            open_bundle(registry, each, "load", {"threads": own.threads}) for each in (old, new)
        )
        for each in (first, second):
            each.bundle.require_whole()
        comparison = Comparison(first, second, request, stack)
        report = _report(comparison, own)
        _write_page(own.page, report, comparison)
        shell.json(report) if shell.as_json else _print(shell, report)
        if not report["passed"]:
            fix = "Retrain or convert it again, or allow more with --max-drop."
            unsure = " Give --annotations, to see which of the two is right."
            raise VerificationError(
                report["verdict"], fix + unsure * (not comparison.meter.labelled)
            )


def _report(comparison: Comparison, options: CompareOptions) -> dict[str, Any]:
    meter, scores, opened = comparison.meter, comparison.overall(), comparison.old.opened
    if not (scores.old > 0 or scores.new > 0):
        raise RequestError(
            "Neither model scores anything on these inputs, so they can show no difference.",
            "Give typical ones, and annotations that belong to them.",
        )
    beyond = comparison.beyond_metric()
    apart = [each for each in beyond if not each["gap"] <= each["limit"]]
    names = opened.bundle.manifest.labels
    agreement = (
        None if meter.labelled else round(min(100 * scores.new / max(scores.old, 1e-9), 100), 3)
    )
    return {
        "passed": scores.drop <= options.max_drop and not apart,
        "verdict": _verdict(meter, scores.drop, options.max_drop, apart),
        "metric": meter.metric,
        "labelled": meter.labelled,
        "inputs": len(comparison.paths),
        "old": comparison.old.facts() | {"score": scores.old},
        "new": comparison.new.facts() | {"score": scores.new},
        "drop": scores.drop,
        "interval": scores.interval,
        "agreement": agreement,
        "beyond_metric": beyond,
        "classes": sorted(
            (
                {"label": n, "name": names[n], **asdict(each)}
                for n, each in comparison.by_class().items()
            ),
            key=lambda each: -each["drop"],
        ),
        "most_different": [
            {"input": str(path), "old": round(old, 3), "new": round(new, 3)}
            for path, old, new in comparison.most_different(_PICTURED)
        ],
        "page": str(options.page),
    }


def _verdict(meter: Meter, drop: float, limit: float, apart: Sequence[dict[str, Any]]) -> str:
    points, finding = f"{abs(drop):.2f} points of {meter.metric}", f"loses no {meter.metric}"
    if drop and meter.labelled:
        finding = f"is {'worse' if drop > 0 else 'better'} by {points}"
    elif drop > 0:
        finding = f"loses {points}, if the old one is taken to be right"
    return f"The new model {finding}. The limit (--max-drop) is {limit:g}." + "".join(
        f" Its {each['name']} differ by {each['gap']:.0%}, where {each['limit']:.0%} is allowed."
        for each in apart
    )


def _interval(ends: tuple[float, float] | None) -> str:
    return f"{ends[0]:.2f} to {ends[1]:.2f}" if ends else "too few inputs"


def _rows(report: dict[str, Any], most_classes: int | None) -> list[list[str]]:
    old, new = report["old"], report["new"]

    def scored(name: str, before: float, after: float, each: dict[str, Any]) -> list[str]:
        return [
            name,
            f"{before:.2f}",
            f"{after:.2f}",
            f"{each['drop']:.2f}",
            _interval(each["interval"]),
        ]

    metric = report["metric"] + ", estimated" * (not report["labelled"])
    classes = report["classes"][:most_classes] if len(report["classes"]) > 1 else ()
    return [
        ["", "old", "new", "drop", "95% interval"],
        scored(metric, old["score"], new["score"], report),
        *(scored(f"  {each['name']}", each["old"], each["new"], each) for each in classes),
        ["size, MB", *(f"{each['megabytes']:.1f}" for each in (old, new)), "", ""],
        ["time, ms", *(f"{each['milliseconds']:.1f}" for each in (old, new)), "", ""],
        ["runs on", *(f"{each['backend']} {each['precision']}" for each in (old, new)), "", ""],
    ]


def _print(shell: Shell, report: dict[str, Any]) -> None:
    rows = _rows(report, _LISTED_CLASSES)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    shell.print(report["verdict"])
    for row in rows:
        shell.print("  ".join(["", *map(str.ljust, row, widths)]).rstrip())
    if report["agreement"] is not None:
        shell.print(f"The models agree to {report['agreement']:.1f}%.")
    shell.print(
        f"That is on {report['inputs']} inputs. {report['page']} has every class, and pictures."
    )


def _require_free(page: Path) -> None:
    if page.is_file():
        with page.open("rb") as file:
            if file.read(len(_MARK)) == _MARK:
                return
    if page.exists() or not page.parent.is_dir():
        problem = "is there, and is no comparison" if page.exists() else "is in no folder"
        raise RequestError(f"{page} {problem}.", "Name another file with --page.")


def _write_page(page: Path, report: dict[str, Any], comparison: Comparison) -> None:
    def pictures(path: Path) -> list[str]:
        sides = ((side, side.opened.adapter) for side in (comparison.old, comparison.new))
        drawn = (own.picture(path, side.predict(own.prepare(path))) for side, own in sides)
        return [base64.b64encode(each).decode() for each in drawn if each]

    examples = [
        each | {"pictures": pictures(Path(each["input"]))} for each in report["most_different"]
    ]
    templates = Environment(loader=PackageLoader("graphport_compare", "."), autoescape=True)
    text = templates.get_template("page.html").render(
        report, rows=_rows(report, None), examples=examples
    )
    page.write_text(text, "utf-8", errors="replace")
