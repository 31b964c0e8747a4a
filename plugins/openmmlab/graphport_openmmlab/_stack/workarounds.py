"""Making the codebases import on today's libraries, without requirements that no model needs."""

from __future__ import annotations

import ast
import collections
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from graphport.plugin import UnavailableError
from graphport_mmconfig import read_config
from graphport_torch import patched

#: The codebases assert upper limits on these two, though they work with later versions.
_ACCEPTED = {"mmcv": "2.0.1", "mmdet": "3.1.0"}
#: Packages and their submodules, which a codebase imports for training, data sets, metrics and
#: unsupported models. Some of them no longer build.
_UNUSED: dict[str, dict[str, Sequence[str]]] = {
    "mmpose": {"xtcocotools": ("coco", "cocoeval", "mask"), "munkres": (), "json_tricks": ()},
    "mmocr": {
        "imgaug": ("augmenters", "augmenters.meta"),
        "lmdb": (),
        "rapidfuzz": ("distance",),
        "skimage": ("morphology",),
    },
    "mmrotate": {"e2cnn": ("nn", "gspaces")},
}
#: Other codebases that each imports where it finds them, for models that are not supported.
_OPTIONAL = {"mmdet": {"mmpretrain"}, "mmyolo": {"mmpose", "mmrotate"}}
#: The __init__ of each imports all that lies below it, with a dozen libraries. Parents come first.
_LAZY_IN_MMAGIC = (
    "utils",
    "datasets",
    "datasets.transforms",
    "models",
    "models.archs",
    "models.base_models",
    "models.editors",
    "models.losses",
)


@contextmanager
def without_side_effects() -> Iterator[None]:
    """Silence the libraries' imports, and undo what they set in the process."""
    # mmdet imports albumentations where it finds it, which would ask the network for updates.
    offline = patched(os.environ, {"NO_ALBUMENTATIONS_UPDATE": "1"})
    # mmseg would overwrite this one.
    tokenizers = {"TOKENIZERS_PARALLELISM": os.environ.get("TOKENIZERS_PARALLELISM", "false")}
    with offline, patched(os.environ, tokenizers), warnings.catch_warnings(), ExitStack() as undo:
        # They are about the libraries' own use of torch, which no user can act on.
        warnings.simplefilter("ignore")
        # They take seconds to import it where they find it, for an optimizer and language models.
        # Those models would also import torchao, which changes what torch.load accepts.
        undo.enter_context(patched(sys.modules, {"transformers": None}))
        if sys.platform != "win32":
            import resource

            files = resource.RLIMIT_NOFILE  # which mmpose raises
            undo.callback(resource.setrlimit, files, resource.getrlimit(files))
        yield


@contextmanager
def versions_accepted() -> Iterator[None]:
    """For importing a codebase's top package, which is where it checks versions."""
    with ExitStack() as undo:
        for name in _ACCEPTED.keys() & sys.modules.keys():
            undo.enter_context(patched(vars(sys.modules[name]), {"__version__": _ACCEPTED[name]}))
        yield


@contextmanager
def importable(codebase: str) -> Iterator[None]:
    """For importing the models and data sets of a codebase whose top package is imported."""
    with ExitStack() as undo:
        undo.enter_context(patched(sys.modules, _placeholders(_UNUSED.get(codebase, {}))))
        if switches := sys.modules.get("mmpretrain.utils.dependency"):
            # Its multimodal models do not import with transformers 5.
            undo.enter_context(patched(vars(switches), {"WITH_MULTIMODAL": False}))
        hidden = dict.fromkeys(_OPTIONAL.get(codebase, set()) - sys.modules.keys())
        undo.enter_context(patched(sys.modules, hidden))
        if codebase == "mmrotate":
            undo.enter_context(patched(vars(collections), {"Sequence": Sequence}))
        elif codebase == "mmagic":
            import numpy as np

            undo.enter_context(patched(vars(np), {"bool8": np.bool_}))
            for package in _LAZY_IN_MMAGIC:
                _import_lazily(f"mmagic.{package}")
        yield


def keypoints_as_data() -> AbstractContextManager[None]:
    """A config can name a file of keypoints, which mmpose would run as Python. Read it instead."""
    from mmengine import ConfigDict

    reader = SimpleNamespace(fromfile=lambda path: ConfigDict(read_config(Path(path))))
    utils = sys.modules.get("mmpose.datasets.datasets.utils")
    return patched(vars(utils), {"Config": reader}) if utils else nullcontext()


def _placeholders(packages: Mapping[str, Sequence[str]]) -> dict[str, _Placeholder]:
    """Modules for those of the packages that do not import, and for their submodules."""
    placed: dict[str, _Placeholder] = {}
    for package, parts in packages.items():
        names = [package, *(f"{package}.{part}" for part in parts)]
        try:
            for name in names:
                import_module(name)
        except (ImportError, AttributeError, ValueError):  # the last two if numpy is too new
            placed |= {name: _Placeholder(name) for name in names}
            for name in names[1:]:
                parent, _, own = name.rpartition(".")
                setattr(placed[parent], own, placed[name])
    return placed


class _Placeholder(ModuleType):
    """Each of its names is a class, which fails when it is called after the imports."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        package = self.__name__.partition(".")[0]

        def refuse(*arguments: Any, **keywords: Any) -> None:
            if not isinstance(sys.modules.get(package), _Placeholder):
                raise UnavailableError(f"This model needs {package}.", f"Install {package}.")

        return type(name, (), {"__init__": refuse})


def _import_lazily(name: str) -> None:
    """In place of running the package's __init__, import each of its names when it is asked for."""
    spec = None if name in sys.modules else find_spec(name)
    if spec is None or spec.origin is None:
        return  # it is imported, or importing what is needed will tell of another layout
    homes = {
        alias.name: f"{name}.{node.module}"
        for node in ast.parse(Path(spec.origin).read_bytes()).body
        if isinstance(node, ast.ImportFrom) and node.level == 1
        for alias in node.names
    }

    def fetch(attribute: str) -> Any:
        if attribute not in homes:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return getattr(import_module(homes[attribute]), attribute)

    package = sys.modules[name] = module_from_spec(spec)
    vars(package)["__getattr__"] = fetch
    parent, _, own = name.rpartition(".")
    setattr(sys.modules[parent], own, package)
