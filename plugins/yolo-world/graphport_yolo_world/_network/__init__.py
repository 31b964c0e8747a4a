"""YOLO-World as it is trained, without its text tower. It serves as the reference."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from graphport_yolo_world._architecture import Architecture
from graphport_yolo_world._network.backbone import Backbone
from graphport_yolo_world._network.head import Head
from graphport_yolo_world._network.neck import Neck


class YoloWorld(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.backbone = nn.ModuleDict({"image_model": Backbone(architecture)})
        self.neck = Neck(architecture)
        self.bbox_head = nn.ModuleDict({"head_module": Head(architecture)})
        width = architecture.text_width
        if architecture.own_prompts and architecture.contrast != "folded":
            self.embeddings = nn.Parameter(torch.zeros(architecture.own_prompts, width))
        if architecture.adapter:
            self.adapter = nn.Sequential(
                nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
            )

    def adapted(self, texts: Tensor) -> Tensor:
        if not self.architecture.adapter:
            return texts
        return nn.functional.normalize(texts + self.adapter(texts), dim=2)

    def forward(self, images: Tensor, texts: Tensor | None) -> tuple[Tensor, ...]:
        """``texts`` is [B or 1, K, D], or None for a reparameterized model."""
        texts = None if texts is None else self.adapted(texts)
        levels = self.neck(self.backbone["image_model"](images), texts)
        maps: tuple[Tensor, ...] = self.bbox_head["head_module"](levels, texts)
        return maps
