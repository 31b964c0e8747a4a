"""``convert client``: choosing the backend, and gathering the program's files."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphport.plugin import (
    Backend,
    OpenBundle,
    Registry,
    RequestError,
    Shell,
    Target,
    note,
    open_bundle,
    stage,
)
from graphport_client._folder import choose_folder, require_usable, write
from graphport_client._plugin import ClientOptions
from graphport_client._self_test import self_test_files
from graphport_client._templates import TASKS, render

_LANGUAGES = {"python": "Python", "cpp": "C++", "javascript": "JavaScript"}


def main(
    shell: Shell, registry: Registry, /, bundle: str, output: str | None = None, **options: Any
) -> None:
    with stage("client"):
        request = registry.request("client", options)
        asked = request.read(ClientOptions)
        opened = open_bundle(registry, bundle, "client", options, every_backend=True)
        require_usable(opened.bundle)
        folder = choose_folder(opened.bundle, output, asked.language)
        target = _choose(opened, asked.language)
        opened, task = replace(opened, targets=[target]), opened.task.name
        if task not in TASKS and (asked.language != "python" or asked.images):
            raise RequestError(
                f"For the task {task} there is only a Python client, with no self-test.",
                "Leave out --language and --images.",
            )
        tests = self_test_files(opened, asked.images) if task in TASKS else {}
        files = render(opened, asked.language, target.backend.client_templates)
        files |= _model_files(opened)
        if asked.language != "cpp" and task in TASKS:
            labels = json.dumps(opened.bundle.manifest.labels, indent=0)
            files["labels.json"] = f"{labels}\n".encode()
        write(folder, files | tests, request)
    if task not in (*TASKS, "tensors"):
        note(f"For the task {task}, the program stops at the model's output tensors.")
    if shell.as_json:
        shell.json(
            {"client": str(folder), "backend": target.backend.name, "files": [*files, *tests]}
        )
    else:
        what = f"a {_LANGUAGES[asked.language]} program for {target.backend.name}"
        shell.print(f"Wrote {folder}: {what}. Its README.md says how to run and test it.")


def _has_client(backend: Backend, language: str) -> bool:
    own = backend.client_templates and (backend.client_templates / language).is_dir()
    return bool(own or (language == "python" and backend.snippet))


def _choose(opened: OpenBundle, language: str) -> Target:
    fitting = [each for each in opened.targets if _has_client(each.backend, language)]
    if built := [each for each in fitting if not each.artifact.prepared_only]:
        return built[0]
    if fitting:
        raise RequestError(
            f"{opened.bundle.path} was made with --prepare-only, so it has no file to run.",
            "Convert the bundle itself, on a machine that has the backend's compiler.",
        )
    own = " or ".join(each.backend.name for each in opened.targets)
    others = [each.name for each in opened.registry.all(Backend) if _has_client(each, language)]
    raise RequestError(
        f"There is no {_LANGUAGES[language]} client for {own}.",
        f"Convert the bundle itself with a --backend that has one: {', '.join(others)}."
        if others
        else "Install the extra onnxruntime, and convert the bundle itself for that backend.",
    )


def _model_files(opened: OpenBundle) -> dict[str, Path]:
    """In a folder that is laid out as the bundle is."""
    bundle, manifest, backend = opened.bundle, opened.bundle.manifest, opened.targets[0].backend
    own: tuple[str, ...] = (f"{backend.name}/", "labels.txt")
    if not backend.compile or f'"{manifest.model}"' in (backend.snippet or ""):
        own += (manifest.model,)
    names = [name for name in manifest.files if name.startswith(own)]
    names += [*manifest.assets, bundle.manifest_file.name]
    return {f"model/{name}": bundle.file(name) for name in names}
