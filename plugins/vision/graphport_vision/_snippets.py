"""Parts of a client, for tasks whose description's ``preprocess`` does not say all."""

from __future__ import annotations

from graphport_vision._description import ImageModel
from graphport_vision._plan import takes_image_sizes
from graphport_vision._preprocess import pad_colour

READ = "import cv2\n\nimage = cv2.imread(str(path))  # BGR\nh, w = image.shape[:2]\n"


def warped(model: ImageModel, padding: float = 1, *, align_corners: bool = False) -> str:
    """Makes ``pixels``, in BGR order, for a model that cuts out a box."""
    height, width = model.preprocess.size
    scales = f"zoom * {width - 1} / {width}, zoom * {height - 1} / {height}"
    middle = f"{(width - align_corners) / 2}, {(height - align_corners) / 2}"
    return READ + (
        "x1, y1, x2, y2 = 0, 0, w, h  # the box to look at\n"
        f"zoom = min({width} / (x2 - x1), {height} / (y2 - y1)) / {padding}\n"
        f"zooms = np.array([{scales if align_corners else 'zoom, zoom'}])\n"
        f"shift = ({middle}) - zooms * (x1 + x2, y1 + y2) / 2\n"
        "matrix = np.column_stack([np.diag(zooms), shift])\n"
        f"pixels = cv2.warpAffine(image, matrix, {(width, height)}, "
        f"borderValue={pad_colour(model.preprocess)})\n"
    )


def as_input(model: ImageModel) -> str:
    """Makes ``inputs`` from ``pixels``."""
    rule, form = model.preprocess, model.pixel_format if model.embed_preprocess else None
    sizes = "inputs.append(np.array([[h, w]], np.int32))  # without the padding\n"
    sizes *= takes_image_sizes(model)
    if form == "bytes":
        return f"inputs = [pixels[None].astype(np.uint8)]\n{sizes}"
    rgb = form == "planar-rgb" if form else rule.color_order == "RGB"
    lines = ["pixels = pixels[..., ::-1]  # to RGB"] * rgb
    if not form:
        lines.append(f"pixels = (pixels - np.float32({rule.mean})) / np.float32({rule.std})")
    planes = "pixels.transpose(2, 0, 1)" + (
        "[None, :1]" if rule.color_order == "grey" else "[None]"
    )
    return "\n".join([*lines, f"inputs = [np.ascontiguousarray({planes}, np.float32)]\n"]) + sizes
