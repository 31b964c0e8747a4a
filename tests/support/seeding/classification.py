from support.seeding import numbered_classes, photos, scaling

SIZES = ("128..256", "320..384", "128x192", None)


def fit(model):
    with scaling(model, r"^head\.(.*\.)?(fc|\w*head)$"):
        model(photos(model, 224, 224), mode="tensor")
    return numbered_classes(model.head)


def gist(result):
    return result.scores[:5].round(3)
