"""What YOLO-World and YOLOE look for: their stored prompts, or the user's."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import torch
from ultralytics.nn.tasks import WorldModel, YOLOEModel

from graphport.plugin import Request, RequestError, UnavailableError, brief, depends_on, pip_line
from graphport_ultralytics._checkpoint import Checkpoint
from graphport_vision import TextOptions
from graphport_vision.prompts import read_features, read_texts, require_one_each, unit_length

_WIDTH = 512
#: Any other name could be a path, from which the encoder would load a program.
_ENCODERS = ("mobileclip:blt", "mobileclip2:b", "clip:ViT-B/32")
_EMBEDDINGS = "give the texts' features with --text-embeddings"


def set_prompts(checkpoint: Checkpoint, request: Request) -> tuple[str, ...] | None:
    """Put the prompts into the network, and give their names. None if the file names them."""
    network, options, name = checkpoint.network, request.read(TextOptions), checkpoint.path.name
    asked = options.texts is not None or options.text_embeddings
    if hasattr(checkpoint.head, "lrpc"):
        raise RequestError(
            f"{name} is a prompt-free YOLOE, which graphport does not convert.",
            "Convert the YOLOE model that takes prompts, with --texts.",
        )
    takes_texts = isinstance(network, WorldModel | YOLOEModel)
    if asked and (not takes_texts or getattr(checkpoint.head, "is_fused", False)):
        raise RequestError(
            f"{name} has fixed classes, so it takes no texts.",
            "Leave them out. --labels renames the classes.",
        )
    if not takes_texts:
        return None
    key = "txt_feats" if isinstance(network, WorldModel) else "pe"
    stored: Any = getattr(network, key, None)
    if not asked and stored is None:
        raise RequestError(f"{name} has no stored prompts.", "Say what to look for with --texts.")
    names, features = _chosen(checkpoint, options, stored) if asked else (None, stored)
    setattr(network, key, features)
    checkpoint.head.nc = features.shape[1]
    return names


def _chosen(checkpoint: Checkpoint, options: TextOptions, stored: Any) -> tuple[Any, Any]:
    texts = None if options.texts is None else read_texts(options.texts)
    if texts and texts.padded:
        raise RequestError("The texts end with a blank entry.", "Remove it.")
    if path := options.text_embeddings:
        rows = unit_length(read_features(path, _WIDTH if stored is None else stored.shape[2]), path)
        if texts:
            require_one_each(texts, len(rows), str(path))
        return texts.names if texts else tuple(map(str, range(len(rows)))), torch.tensor(rows)[None]
    assert texts
    own = checkpoint.names
    if stored is not None and stored.shape[1] == len(own) and set(texts.names) <= set(own):
        return texts.names, stored[:, [own.index(text) for text in texts.names]]
    return texts.names, _encoded(checkpoint, texts.names)


def _encoded(checkpoint: Checkpoint, texts: tuple[str, ...]) -> Any:
    if (encoder := getattr(checkpoint.network, "text_model", _ENCODERS[0])) not in _ENCODERS:
        raise RequestError(
            f"{checkpoint.path} names the unknown text encoder {encoder!r}.",
            f"Instead, {_EMBEDDINGS}.",
        )
    if find_spec("clip") is None:
        install = pip_line("install", "git+https://github.com/ultralytics/CLIP.git")
        raise UnavailableError(
            "New texts need ultralytics' text encoder, and its package `clip` is not installed.",
            f"Either {_EMBEDDINGS}, or install it: {install}",
        )
    depends_on(None)  # on weights that ultralytics finds or downloads
    try:
        return checkpoint.network.get_text_pe(list(texts)).float().clone()
    except Exception as error:
        raise UnavailableError(
            f"ultralytics could not encode the texts. {brief(error)}",
            f"It downloads its encoder on first use. Check the connection, or {_EMBEDDINGS}.",
        ) from error
