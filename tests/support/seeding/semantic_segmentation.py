from support.seeding import numbered_classes, photos, scaling

#: 769x1025 holds the largest stock windows, of which a whole Cityscapes image has too many.
SIZES = ("96..160", "128..256", "320..384", "128x192", "512x512", "769x1025", None)
#: For a look at the results of a verified bundle. A Cityscapes image takes 16 times as long.
QUICK_SIZE = (256, 512)


def fit(model):
    batch = photos(model, 128, 128)
    shapes = dict.fromkeys(("img_shape", "ori_shape", "pad_shape"), batch.shape[2:])
    with scaling(model, "conv_seg$"):
        model.encode_decode(batch, [shapes] * len(batch))
    return numbered_classes(model.decode_head)


def gist(result):
    return result.mask
