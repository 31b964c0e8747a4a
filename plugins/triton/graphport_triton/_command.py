"""``convert triton``: its arguments, and moving the files into the repository."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from graphport import Bundle, VerificationError
from graphport.plugin import RequestError, ScriptParser, Shell, note, write_files
from graphport_triton._config import CONFIG, LABELS, config_text, max_batch_size, scored_output
from graphport_triton._served import choose


def run(arguments: Sequence[str], shell: Shell) -> None:
    parser = ScriptParser(shell, "triton", "Write REPOSITORY/NAME/config.pbtxt and the model.")
    parser.add_argument("bundle", help="a folder that a conversion wrote")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="REPOSITORY",
        help="the folder of the model repository",
    )
    parser.add_argument(
        "--name", help="the model's name in Triton; default: the name of the bundle's folder"
    )
    parser.add_argument(
        "--backend", help="the bundle's backend to serve; default: the first that is not openvino"
    )
    parser.add_argument("--model-version", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "--max-batch-size", type=int, metavar="N", help="default: the bundle's largest, or 8"
    )
    parser.add_argument(
        "--replace", action="store_true", help="replace that version, the config and the labels"
    )
    parser.add_argument(
        "--no-verify",
        action="store_true",
        help="serve a lower-precision model whose loss of accuracy was never measured",
    )
    asked = parser.parse_args(arguments)
    if asked.model_version < 1:
        parser.error("--model-version starts at 1")
    bundle = _require_servable(Bundle(asked.bundle), unverified=asked.no_verify)
    name = _name(asked.name, bundle)
    served = choose(bundle, asked.backend)
    batch = max_batch_size(bundle.manifest, served, asked.max_batch_size)
    files: dict[str, Path | bytes] = {
        f"{asked.model_version}/{target}": source for target, source in served.files.items()
    }
    if scored_output(bundle.manifest):
        lines = (" ".join(label.splitlines()) + "\n" for label in bundle.manifest.labels)
        files[LABELS] = "".join(lines).encode()
    # It comes last, as a server that polls the repository loads the model when it sees this.
    files[CONFIG] = config_text(name, bundle.manifest, served, batch).encode()
    folder = asked.output / name
    _refuse_overwriting(folder, bundle, replace=asked.replace)
    write_files(folder, files)
    if shell.as_json:
        shell.json({"model": str(folder), "files": list(files), "max_batch_size": batch})
    else:
        shell.print("\n  ".join([f"Wrote {folder}", *files]))
        shell.print("Triton has not loaded it. Give that folder's parent as --model-repository.")


def _require_servable(bundle: Bundle, *, unverified: bool) -> Bundle:
    files = bundle.check_files()
    if bundle.failed or files.status == "failed":
        problem = "it has failed verification" if bundle.failed else files.detail
        raise RequestError(
            f"{bundle.path} cannot be served: {problem}.", "Convert the source again."
        )
    budget = bundle.manifest.budget
    if budget and not budget.measurements and not unverified:
        raise VerificationError(
            f"{bundle.path} is {bundle.manifest.precision}, and its loss was never measured.",
            "Convert it again with typical inputs, or add --no-verify to serve it anyway.",
        )
    if not bundle.verified or bundle.manifest.assumptions:
        note(f"{bundle.verdict}.")
    return bundle


def _name(given: str | None, bundle: Bundle) -> str:
    """It is a folder's name, and a part of Triton's URLs."""
    own = bundle.path.stem if bundle.single_file else bundle.path.resolve().name
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", own if given is None else given).strip(".-") or "model"
    if given not in (None, plain):
        raise RequestError(
            f"--name cannot be {given!r}.", f"Use letters, digits, '_', '.' and '-', as in {plain}."
        )
    return plain


def _refuse_overwriting(folder: Path, bundle: Bundle, *, replace: bool) -> None:
    own, target = bundle.path.resolve(), folder.resolve()
    if target.is_relative_to(own) or own.is_relative_to(target):
        raise RequestError(f"{folder} and the bundle overlap.", "Choose another -o or --name.")
    if any(path.is_file() for path in (target, *target.parents)):
        raise RequestError(f"A file is in the way of {folder}.", "Choose another -o or --name.")
    if folder.is_dir() and any(folder.iterdir()) and not replace:
        raise RequestError(
            f"The repository has a model {folder.name} already.",
            "Add --replace, perhaps with a new --model-version, or choose another --name.",
        )
