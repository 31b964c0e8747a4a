import torch

from support.seeding import photos, scaling

SIZES = ("96..160",)


def fit(model):
    head, batch = model.det_head, photos(model, 160, 160)
    if not hasattr(head, "binarize"):
        return {}
    # The same value for each of a cell's pixels, or the map would be a chequerboard.
    for layer in head.binarize:
        if isinstance(layer, torch.nn.ConvTranspose2d):
            layer.weight.copy_(layer.weight[..., :1, :1].clone())
    with scaling(model, r"binarize\.4$", {r"binarize\.4$": -3}):
        head(model.extract_feat(batch), None, mode="loss")
    return {}


def gist(result):
    return result.scores[:5].round(3)
