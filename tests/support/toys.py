"""Toy classifiers, each with a layer that exporters have trouble with."""

import cv2
import torch
from torch.nn import functional

from graphport.plugin import Model
from graphport_vision import Classifier, ClassifierTrace, Preprocess

MEAN, STD = (10.0, 120.0, 200.0), (30.0, 60.0, 90.0)


def grid_sample(x):
    return functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)


LAYERS = {
    "plain": lambda x: x,
    # Tracing takes int() for a constant, so this is right at the traced size alone.
    "baked_size": lambda x: x[:, :, : int(x.shape[2]) // 2],
    "leaky": lambda x: x + 0.1 * (x.mean(0, keepdim=True) - x),
    "grid_sample": grid_sample,
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcdw", x, x) / 100,
    "counted": lambda x: x + (x.detach() * 0 == 0).cumsum(3) / 64,
    "first": lambda x: x + (x.detach() * 0 == 0).max(3, keepdim=True)[1],
    "one_size": lambda x: x + torch.ones(64, 64),
    "unexportable": lambda x: x + torch.linalg.svdvals(x).mean(),
}


class Toy(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(3, 4, 3, padding=1)
        self.layer = layer

    def forward(self, images):
        return self.layer(self.conv(images)).mean((2, 3))


class WithShortcut(Toy):
    def forward(self, images):
        return super().forward(images) + images[:, :1].mean((2, 3))


def load(source, request):
    name = source.text.removeprefix("toy:")
    network = (WithShortcut(LAYERS["plain"]) if name == "shortcut" else Toy(LAYERS[name])).eval()

    @torch.no_grad()
    def reference(image, canvas):
        rgb = torch.from_numpy(
            cv2.cvtColor(cv2.resize(image, canvas.size[::-1]), cv2.COLOR_BGR2RGB)
        )
        tensor = ((rgb - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)[None]
        logits = network(tensor)
        return ClassifierTrace(tensor.numpy(), logits.numpy(), logits.softmax(1).numpy())

    preprocess = Preprocess(size=(64, 64), resize="stretch", color_order="RGB", mean=MEAN, std=STD)
    return Model(
        name="toy",
        task="classification",
        framework="torch",
        network=network,
        outputs=("logits",),
        description=Classifier(preprocess=preprocess).as_json(),
        reference=reference,
        labels=("[red]one", "två", "three, or more", "four"),
    )
