"""The CLIP text tower that a checkpoint holds. Children are named as its keys."""

from __future__ import annotations

import gzip
from collections.abc import Sequence
from functools import cached_property
from importlib import resources
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport.plugin import Conversion, RequestError, track
from graphport_torch import Checkpoint, load_weights, reference_mode
from graphport_torch.texts import export_text_encoder
from graphport_vision.prompts import ClipTokenizer

TOWER = "backbone.text_model."
_PREFIX = f"{TOWER}model."
_HEAD_WIDTH, _VOCABULARY, _CONTEXT = 64, 49408, 77
_AT_ONCE = 64
_TABLE = resources.files("graphport_yolo_world") / "clip_table"


def merges() -> str:
    return gzip.decompress((_TABLE / "merges.txt.gz").read_bytes()).decode()


def merges_licence() -> str:
    return (_TABLE / "LICENSE.txt").read_text(encoding="utf-8")


def has_tower(checkpoint: Checkpoint) -> bool:
    return any(key.startswith(_PREFIX) for key in checkpoint.shapes)


class _Layer(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.self_attn = nn.ModuleDict(
            {f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")}
        )
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})
        self.layer_norm1, self.layer_norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.heads = width // _HEAD_WIDTH

    def forward(self, state: Tensor, mask: Tensor) -> Tensor:
        normed = self.layer_norm1(state)
        query, key, value = (
            self.self_attn[f"{name}_proj"](normed)
            .reshape(state.shape[0], -1, self.heads, _HEAD_WIDTH)
            .transpose(1, 2)
            for name in "qkv"
        )
        shares = (query @ key.transpose(2, 3) / _HEAD_WIDTH**0.5 + mask).softmax(3)
        state = state + self.self_attn["out_proj"]((shares @ value).transpose(1, 2).flatten(2))
        hidden = self.mlp["fc1"](self.layer_norm2(state))
        result: Tensor = state + self.mlp["fc2"](hidden * (1.702 * hidden).sigmoid())
        return result


class _Tower(nn.Module):
    mask: Tensor

    def __init__(self, width: int, hidden: int, depth: int, outputs: int) -> None:
        super().__init__()
        embeddings = {
            "token_embedding": nn.Embedding.from_pretrained(torch.empty(_VOCABULARY, width)),
            "position_embedding": nn.Embedding.from_pretrained(torch.empty(_CONTEXT, width)),
        }
        layers = nn.ModuleList(_Layer(width, hidden) for _ in range(depth))
        self.text_model: Any = nn.ModuleDict(
            {
                "embeddings": nn.ModuleDict(embeddings),
                "encoder": nn.ModuleDict({"layers": layers}),
                "final_layer_norm": nn.LayerNorm(width),
            }
        )
        self.text_projection = nn.Linear(width, outputs, bias=False)
        future = torch.full((_CONTEXT, _CONTEXT), -torch.inf).triu(1)
        self.register_buffer("mask", future, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        model, length = self.text_model, tokens.shape[1]
        state = model.embeddings.token_embedding(tokens)
        state = state + model.embeddings.position_embedding.weight[:length]
        mask = self.mask[:length, :length]
        for layer in model.encoder.layers:
            state = layer(state, mask)
        # The end token has the highest number, and a text's own is the first of them.
        end = tokens.float().argmax(1).reshape(-1, 1, 1).expand(-1, 1, state.shape[2])
        features: Tensor = self.text_projection(model.final_layer_norm(state.gather(1, end)[:, 0]))
        return features / (features * features).sum(1, keepdim=True).sqrt()


class Clip:
    """Loads the tower on first use, since a conversion with given features needs none."""

    def __init__(self, checkpoint: Checkpoint, text_width: int) -> None:
        self._checkpoint = checkpoint
        self._text_width = text_width
        #: The strict loading's report, once the tower has been used.
        self.loaded: str | None = None

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        chunks = [
            self._tokenizer(texts[start : start + _AT_ONCE])
            for start in range(0, len(texts), _AT_ONCE)
        ]
        with reference_mode():
            features = [
                self._tower(torch.from_numpy(tokens))
                for tokens in track(chunks, "batches of texts")
            ]
        return torch.cat(features).numpy()

    def export(self, path: Path, conversion: Conversion) -> None:
        export_text_encoder(self._tower, path, conversion)

    @cached_property
    def _tokenizer(self) -> ClipTokenizer:
        return ClipTokenizer(merges())

    @cached_property
    def _tower(self) -> _Tower:
        whole = self._checkpoint
        shapes = {
            key.removeprefix(_PREFIX): shape
            for key, shape in whole.shapes.items()
            if key.startswith(_PREFIX)
        }
        layer = "text_model.encoder.layers.{}.mlp.fc1.weight"
        first = shapes.get(layer.format(0), ())
        if len(first) != 2 or first[1] % _HEAD_WIDTH:
            raise RequestError(
                f"The text tower in {whole.path} is not CLIP's, or is not whole.",
                "Give features computed elsewhere with --text-embeddings.",
            )
        depth = next(n for n in count() if layer.format(n) not in shapes)
        tower = _Tower(first[1], first[0], depth, self._text_width).eval()
        self.loaded = load_weights(
            tower, whole.below(_PREFIX), ignore=lambda key: key.endswith(".position_ids")
        )
        return tower
