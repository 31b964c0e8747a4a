import torch

from support.seeding import photos, scaling

SIZES = ("16..40",)
PHOTO_SIZE = (40, 32)


def offline(settings):
    return {
        key: each for key, each in settings.items() if key not in ("perceptual_loss", "gan_loss")
    }


def fit(model):
    batch = photos(model, 24, 24)
    with scaling(model, "no layer gives logits"):
        output = model(batch, mode="tensor")
    # Most pixels should lie between black and white, and some beyond.
    generator = getattr(model, "generator_ema", None) or model.generator
    last = [each for each in generator.modules() if isinstance(each, torch.nn.Conv2d)][-1]
    last.weight *= 0.4
    last.bias *= 0.4
    last.bias += 0.5 - output.mean()
    return {}


def gist(result):
    return result.image // 16
