"""All that it takes to import OpenMMLab's libraries. Importing this package is cheap."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from types import ModuleType

from graphport.plugin import Library, UnavailableError, brief, install_line, pip_line
from graphport_openmmlab._stack.workarounds import (
    importable,
    versions_accepted,
    without_side_effects,
)

#: Each of these is also the name of the extra that installs it.
_WITH_EXTRA = ("mmdet", "mmyolo", "mmpretrain", "mmseg")
#: These go on top of the extra mmdet, without their requirements.
_ON_TOP = {"mmpose": "1.3.2", "mmocr": "1.0.1", "mmagic": "1.2.0", "mmrotate": "1.0.0rc1"}
CODEBASES = (*_WITH_EXTRA, *_ON_TOP)

#: The distributions that provide each library.
LIBRARIES = {
    "mmcv": ("mmcv", "mmcv-lite", "mmcv-full", "onedl-mmcv"),
    "mmengine": ("mmengine", "onedl-mmengine"),
    "mmdet": ("mmdet", "onedl-mmdetection"),
    "mmyolo": ("mmyolo",),
    "mmpretrain": ("mmpretrain", "onedl-mmpretrain"),
    "mmseg": ("mmsegmentation", "onedl-mmsegmentation"),
    "mmpose": ("mmpose", "onedl-mmpose"),
    "mmocr": ("mmocr",),
    "mmagic": ("mmagic",),
    "mmrotate": ("mmrotate",),
}
# Earlier major versions are another generation, which was not built on mmengine.
_FIRST_MAJOR = {"mmcv": 2, "mmdet": 3, "mmseg": 1, "mmpose": 1, "mmocr": 1, "mmrotate": 1}
_ON_MMDET = ("mmyolo", "mmpose", "mmocr", "mmrotate")
#: Of mmagic, only these are imported.
_UPSCALERS = (
    "datasets.transforms.formatting",
    "datasets.transforms.loading",
    "models.data_preprocessors",
    "models.losses.pixelwise_loss",
    *(f"models.editors.{name}" for name in ("edsr", "esrgan", "rdn", "real_esrgan", "srcnn")),
)


def libraries() -> Iterator[Library]:
    for name, providers in LIBRARIES.items():
        is_codebase = name in CODEBASES
        extra = name if name in _WITH_EXTRA else CODEBASES[0]
        yield Library(
            name=name,
            summary=f"it builds {'its own' if is_codebase else 'OpenMMLab'} models",
            distributions=providers,
            load=partial(import_codebase, name) if is_codebase else partial(_import, name, extra),
            extra=extra,
            install=partial(_install_line, name) if name in _ON_TOP else None,
        )


def import_codebase(name: str) -> ModuleType:
    """The codebase's package, with its models and transforms registered.

    The imports stay in the process, unless they are made inside ``isolation.isolated``.
    """
    if find_spec(name) is None:
        raise UnavailableError(f"{name} is not installed.", _how_to_install(name))
    parts = _UPSCALERS if name == "mmagic" else ("datasets", "models")
    wanted = [f"{name}.{part}" for part in parts if f"{name}.{part}" not in sys.modules]
    with without_side_effects():
        for library in ("torch", "cv2", "mmengine", "mmcv"):
            _import(library, name)
        if "mmcv._ext" not in sys.modules and find_spec("mmcv._ext") is None:
            sys.modules["mmcv._ext"] = _import(f"{__name__}.operators", name).extension()
        _import("mmcv.ops", name)
        if name in _ON_MMDET:
            import_codebase("mmdet")
        package = _import_package(name, name)
        if wanted:
            with importable(name):
                for module in wanted:
                    _import(module, name)
    return package


def _import_package(name: str, extra: str) -> ModuleType:
    with nullcontext() if name in sys.modules else versions_accepted():
        return _import(name, extra)


def _install_line(name: str) -> str:
    if name not in _ON_TOP:
        return install_line(name)
    on_top = pip_line("install", "--no-deps", f"{name}=={_ON_TOP[name]}")
    return on_top if find_spec("mmdet") else f"{install_line('mmdet')} && {on_top}"


def _how_to_install(name: str) -> str:
    if find_spec("mmcv") and not any(distributions(name="mmcv-lite")):
        # The extra would put mmcv-lite over the user's own build.
        return (
            f"Install {LIBRARIES[name][0]} beside your mmcv. "
            f"Or, in a new environment, run: {_install_line(name)}"
        )
    return f"Run: {_install_line(name)}"


def _import(module: str, extra: str) -> ModuleType:
    try:
        imported = import_module(module)
    except Exception as error:
        raise UnavailableError(
            f"{module} does not import. {brief(error)}",
            _remedy(module, extra, error),
        ) from error
    if module in _FIRST_MAJOR and int(imported.__version__.split(".")[0]) < _FIRST_MAJOR[module]:
        raise UnavailableError(
            f"{module} {imported.__version__} is of an older generation; "
            f"graphport needs {_FIRST_MAJOR[module]}.0 or later.",
            f"In a new environment, run: {_install_line(extra)}",
        )
    return imported


def _remedy(module: str, extra: str, error: Exception) -> str:
    install = _install_line(extra)
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing:
        return f"Install {missing.partition('.')[0]}, or run: {install}"
    if module == "mmcv.ops":
        return f"If mmcv was compiled for another torch, uninstall it and run: {install}"
    return f"Repair {module.partition('.')[0]}, or uninstall it and run: {install}"
