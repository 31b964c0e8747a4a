"""The closing summary of a conversion: what was written, what was checked, and how to run it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence

from graphport import Bundle
from graphport.plugin import Measurement, Shell, TensorSpec, Verdict, shell_line

_FLOAT_LAYERS_SHOWN, _FILES_SHOWN, _TENSORS_SHOWN = 12, 6, 2


def show_summary(shell: Shell, bundle: Bundle) -> None:
    manifest, path = bundle.manifest, shell_line([str(bundle.path)])
    checks, rows = Verdict(manifest.checks).rows(), _main_rows(bundle)
    if shell.verbose:
        others = _by_folder([name for name in manifest.files if name != manifest.model])
        rows += [
            *bundle_rows(bundle)[1:],
            ("files", ", ".join([bundle.manifest_file.name, *others])),
        ]
    else:
        rows += tensor_rows(manifest.inputs, manifest.outputs, _TENSORS_SHOWN)
        pages = [bundle.file(name) for name in manifest.files if name.endswith(".html")]
        report = f" and in {pages[0]}" if pages else ""
        passed = sum(row[0] == "passed" for row in checks)
        rows.append(("checks", f"{passed} passed. They are listed with --verbose{report}."))
        checks = [row for row in checks if row[0] != "passed"]
    shell.table(f"{bundle.verdict}.", rows)
    if checks:
        shell.table("Checks", checks)
    shell.table("Next", ())
    if (first := manifest.backends[0]).prepared_only:
        where = bundle.model.parent if bundle.single_file else bundle.file(first.name)
        shell.print(f"  Compile it with {first.name}: all that is needed is in {where}.")
        return
    shell.print(f"  {shell.program} run {path} FILE_OR_FOLDER")
    if manifest.evidence:
        shell.print(f"  {shell.program} verify {path}    (on the machine where it is to run)")


def _main_rows(bundle: Bundle) -> list[tuple[str, str]]:
    manifest, budget, rows = bundle.manifest, bundle.manifest.budget, []
    if budget and budget.measurements:
        worst = max(budget.measurements, key=lambda each: each.drop)
        rows = [("accuracy", _loss(manifest.precision, worst, budget.max_drop))]
    folder = f"{bundle.model.parent}{os.sep}" if bundle.model.parent.parts else ""
    return [*rows, ("model", folder + bundle_rows(bundle)[0][1])]


def _loss(precision: str, measured: Measurement, limit: float) -> str:
    loss = f"{measured.drop:.2f}" if measured.drop > 0 else "no"
    basis = {
        "labels": "measured with labels",
        "estimate": "estimated without labels",
        "outputs": "measured against the FP32 outputs",
    }[measured.basis]
    return (
        f"{precision.upper()} loses {loss} points of {measured.metric}; "
        f"the limit (--max-drop) is {limit:g}.\n"
        f"This is {basis}, on {measured.inputs} inputs."
    )


def bundle_rows(bundle: Bundle) -> list[tuple[str, str]]:
    """The main facts of ``bundle``, as a table for people."""
    manifest, budget, precision = bundle.manifest, bundle.manifest.budget, bundle.manifest.precision
    files = [f for f in (bundle.model, bundle.external_data(manifest.model)) if f and f.is_file()]
    size = f", {sum(file.stat().st_size for file in files) / 1e6:.1f} MB" if files else ""
    rows = []
    if budget and budget.share is not None:
        how = f"{budget.share:.1f}% of the multiply-accumulates"
        if budget.calibration_samples:
            how += f"; method {budget.method}, on {budget.calibration_samples} samples"
        layers = [f"{name} ({why})" for name, why in budget.float_layers.items()]
        if (more := len(layers) - _FLOAT_LAYERS_SHOWN) > 0:
            layers[_FLOAT_LAYERS_SHOWN:] = [f"and {more} more in the manifest"]
        rows = [(precision, how), ("in float", "\n".join(layers) or "no layer")]
    elif precision != manifest.source_precision:
        precision = f"{manifest.source_precision}, which the compiler takes to {precision}"
    return [
        ("model", f"{manifest.model}{size}, {precision}, opset {manifest.opset}"),
        *rows,
        ("source", f"{manifest.source.name} ({manifest.source.loader}, {manifest.task})"),
        *tensor_rows(manifest.inputs, manifest.outputs),
    ]


def _by_folder(names: Sequence[str]) -> list[str]:
    """A folder stands for its files where it has many, as a calibration set has."""
    counts = Counter(name.rpartition("/")[0] for name in names)
    many = {folder for folder, count in counts.items() if folder and count > _FILES_SHOWN}
    shown = [name for name in names if name.rpartition("/")[0] not in many]
    return [*shown, *(f"{folder}/ ({counts[folder]} files)" for folder in sorted(many))]


def tensor_rows(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], most: int | None = None
) -> list[tuple[str, str]]:
    """A row for each tensor, or one for all inputs or outputs if there are more than ``most``."""
    rows = []
    for title, specs in (("input", inputs), ("output", outputs)):
        if most and len(specs) > most:
            rows.append((f"{title}s", ", ".join(spec.name for spec in specs)))
        else:
            rows += [(title if index == 0 else "", str(spec)) for index, spec in enumerate(specs)]
    return rows
