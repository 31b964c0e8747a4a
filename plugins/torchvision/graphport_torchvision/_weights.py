"""A model as torchvision builds it for its stock weights, with those or with the user's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torchvision import models

from graphport.plugin import RequestError, UnavailableError, brief, note
from graphport_torch import load_weights, patched, read_checkpoint

#: Only training reads these heads.
_AUXILIARY = re.compile(r"(aux_classifier|aux[12]|AuxLogits)\.")
_KINDS = {
    "classification": models,
    "detection": models.detection,
    "segmentation": models.segmentation,
}


@dataclass(frozen=True)
class Built:
    name: str
    task: str
    network: Any
    #: The stock weights that it has, or that the user's are taken to be trained from.
    stock: Any
    is_stock: bool
    file: Path
    labels: tuple[str, ...]
    #: A sentence for the manifest.
    loaded: str


def build(name: str, given: str | None) -> Built:
    task, variants = _find(name), models.get_model_weights(name)
    if given is None or given in variants.__members__:
        stock = variants[given or "DEFAULT"]
        file, is_stock = _downloaded(stock), True
    else:
        if not (file := Path(given)).exists():
            raise RequestError(
                f"There is no file {given}, and {name} has no stock weights of that name.",
                f"Check the path, or give one of: {', '.join(variants.__members__)}.",
            )
        named = [each for each in variants if each.url.endswith(f"/{file.name}")]
        stock, is_stock = (named or [variants.DEFAULT])[0], bool(named)
    checkpoint, labels = read_checkpoint(file), tuple(stock.meta["categories"])
    network, weights = _unloaded(name, stock, labels, checkpoint.shapes)
    classes = _classes(network, checkpoint.renamed(weights).shapes, len(labels))
    if classes != len(labels):
        network, weights = _unloaded(name, stock, [""] * classes, checkpoint.shapes)
    for part in [each for each, _ in network.named_children() if _AUXILIARY.match(f"{each}.")]:
        setattr(network, part, None)
    loaded = load_weights(
        network,
        checkpoint.renamed(weights),
        ignore=lambda key: bool(_AUXILIARY.match(key)) or key.endswith("num_batches_tracked"),
    )
    if not is_stock:
        labels = tuple(map(str, range(classes)))
    return Built(name, task, network.eval(), stock, is_stock, file, labels, loaded)


def _find(name: str) -> str:
    known = {each: task for task, module in _KINDS.items() for each in models.list_models(module)}
    if name not in known:
        near = get_close_matches(name, known, n=3)
        raise RequestError(
            f"torchvision has no classifier, detector or segmenter named {name!r}.",
            f"Did you mean {' or '.join(near)}?"
            if near
            else "torchvision.models.list_models() gives the names.",
        )
    return known[name]


def _downloaded(stock: Any) -> Path:
    """In the folder that torchvision itself uses."""
    file = Path(torch.hub.get_dir(), "checkpoints", stock.url.rpartition("/")[2])
    if not file.exists():
        note(f"Downloading {stock.url}.", keep=False)
        digest = re.search(r"-([0-9a-f]+)\.\w+$", file.name)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(
                stock.url, str(file), digest and digest[1], progress=False
            )
        except (OSError, RuntimeError) as error:
            raise UnavailableError(
                f"{stock.url} could not be downloaded. {brief(error)}",
                "Check the connection, or fetch that file and give it with --weights.",
            ) from error
    return file


def _unloaded(
    name: str, stock: Any, labels: Any, keys: Mapping[str, Any]
) -> tuple[Any, dict[str, str]]:
    """The network, and today's name of each key.

    Stock weights bring settings, such as frozen batch norms. So the builder is asked for them, and
    is handed the keys alone.
    """
    names = {key: key for key in keys}
    with (
        patched(stock.meta, {"categories": labels}),
        patched(vars(stock), {"get_state_dict": lambda **_: names}),
        _not_loading(),
    ):
        network = models.get_model(name, weights=stock)
    own = network.state_dict().keys()
    # Older releases had these layers outside of a block. DenseNet's builder has renamed its own.
    return network, {old: _moved(new, own) for new, old in names.items()}


@contextmanager
def _not_loading() -> Iterator[None]:
    module: Any = torch.nn.Module
    load, module.load_state_dict = module.load_state_dict, lambda *_, **__: None
    try:
        yield
    finally:
        module.load_state_dict = load


def _moved(key: str, own: Any) -> str:
    if key in own:
        return key
    stem, _, last = key.rpartition(".")
    doubled = re.sub(
        r"(_head\.conv)\.(\d)$", lambda found: f"{found[1]}.{int(found[2]) // 2}", stem
    )
    numbered = re.sub(r"\.mask_fcn(\d)$", lambda found: f".{int(found[1]) - 1}", stem)
    layered = re.sub(r"\.linear_([12])$", lambda found: f".{3 * (int(found[1]) - 1)}", stem)
    stems = (f"{doubled}.0", f"{stem}.0.0", f"{numbered}.0", layered)
    return next((new for each in stems if (new := f"{each}.{last}") in own), key)


def _classes(network: Any, shapes: Mapping[str, tuple[int, ...]], stock: int) -> int:
    """Layers that have a part for each class grow with their number."""
    for key, value in network.state_dict().items():
        saved = shapes.get(key, ())
        differs = (
            len(saved) == value.ndim == 1 and saved[0] != len(value) and not _AUXILIARY.match(key)
        )
        if differs and len(value) % stock == 0 and saved[0] * stock % len(value) == 0:
            return saved[0] * stock // len(value)
    return stock
