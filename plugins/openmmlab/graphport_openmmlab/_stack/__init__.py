"""All that it takes to import OpenMMLab's libraries. Importing this package is cheap."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from types import ModuleType

from graphport.plugin import Library, UnavailableError, brief, install_line, pip_line
from graphport_openmmlab._stack.absent import hidden

#: Each of these is also the name of the extra that installs it.
_WITH_EXTRA = ("mmdet", "mmyolo", "mmpretrain", "mmseg")
#: These go on top of the extra mmdet, without their requirements. Each has a module here, whose
#: ``register`` does what more it takes to import it.
_ON_TOP = {"mmpose": "1.3.2", "mmocr": "1.0.1", "mmagic": "1.2.0", "mmrotate": "1.0.0rc1"}
CODEBASES = (*_WITH_EXTRA, *_ON_TOP)

_DISTRIBUTIONS = {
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
#: The codebases assert upper limits on these two, though they work with later versions.
_ACCEPTED = {"mmcv": "2.0.1", "mmdet": "3.1.0"}


def libraries() -> Iterator[Library]:
    for name, providers in _DISTRIBUTIONS.items():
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


@cache
def import_codebase(name: str) -> ModuleType:
    """The codebase's package, with its models and transforms registered."""
    if find_spec(name) is None:
        raise UnavailableError(f"{name} is not installed.", _how_to_install(name))
    # mmdet imports albumentations where it finds it, which would ask the network for updates.
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    with warnings.catch_warnings():
        # They are about the libraries' own use of torch, which no user can act on.
        warnings.simplefilter("ignore")
        for library in ("torch", "cv2", "mmengine"):
            _import(library, name)
        mmcv = _import("mmcv", name)
        if "mmcv._ext" not in sys.modules and find_spec("mmcv._ext") is None:
            sys.modules["mmcv._ext"] = _import(f"{__name__}.operators", name).extension()
        _import("mmcv.ops", name)
        with _version_accepted(mmcv):
            return _register(name)


def _install_line(name: str) -> str:
    if name not in _ON_TOP:
        return install_line(name)
    on_top = pip_line("install", "--no-deps", f"{name}=={_ON_TOP[name]}")
    return on_top if find_spec("mmdet") else f"{install_line('mmdet')} && {on_top}"


def _how_to_install(name: str) -> str:
    if find_spec("mmcv") and not any(distributions(name="mmcv-lite")):
        # The extra would put mmcv-lite over the user's own build.
        return (
            f"Install {_DISTRIBUTIONS[name][0]} beside your mmcv. "
            f"Or, in a new environment, run: {_install_line(name)}"
        )
    return f"Run: {_install_line(name)}"


def _register(name: str) -> ModuleType:
    if find_spec("mmpretrain") and find_spec("transformers"):
        # Its multimodal models do not import with transformers 5, and mmdet imports it too.
        vars(_import("mmpretrain.utils.dependency", name))["WITH_MULTIMODAL"] = False
    if name == "mmyolo" or name in _ON_TOP.keys() - {"mmagic"}:
        mmdet = import_codebase("mmdet")
        if name in ("mmocr", "mmrotate"):
            with _version_accepted(mmdet):
                _import(name, name)
    if name in _ON_TOP:
        import_module(f"{__name__}.{name}").register(partial(_import, extra=name))
        return _import(name, name)
    package = _import(name, name)
    with hidden("mmpose", "mmrotate"):  # mmyolo would import them, which takes more than that
        _import(f"{name}.datasets", name)
        models = _import(f"{name}.models", name)
    if name == "mmdet":
        # In mmdet 3.3.0 this head's prediction reads a loss that it does not have.
        models.SSDHead.loss_cls = property(lambda head: head._modules.get("loss_cls"))
    return package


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


@contextmanager
def _version_accepted(library: ModuleType) -> Iterator[None]:
    real = library.__version__
    vars(library)["__version__"] = _ACCEPTED[library.__name__]
    try:
        yield
    finally:
        vars(library)["__version__"] = real
