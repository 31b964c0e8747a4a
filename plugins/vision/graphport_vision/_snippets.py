"""Pre-processing written out as a program, for the report. It gives the usual input size."""

from __future__ import annotations

from inspect import getsource

from graphport_vision._description import ImageModel, Preprocess
from graphport_vision._plan import takes_image_sizes
from graphport_vision._preprocess import (
    central_square,
    goal_size,
    pad_colour,
    resized_size,
    start_of,
)

READ = 'import cv2\n\nimage = cv2.imread("photo.jpg")  # BGR\nh, w = image.shape[:2]\n'
_OPENCV = {"bilinear": "LINEAR", "bicubic": "CUBIC", "lanczos": "LANCZOS4"}


def resized(model: ImageModel) -> str:
    """Makes ``pixels``, in BGR order, from the file."""
    rule = model.preprocess
    lines = [READ.rstrip()]
    if rule.color_order == "grey":
        lines.append("image = np.dstack([cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)] * 3)")
    lines += [_new_size(rule), _resize(rule)]
    if rule.resize == "crop-first" or (rule.resize == "stretch" and rule.crop_fraction == 1):
        return "\n".join([*lines, "pixels = image\n"])
    height, width = rule.size
    lines.append(f"pixels = np.full({(height, width, 3)}, {pad_colour(rule)}, np.float32)")
    if rule.placement == "top-left":
        return "\n".join([*lines, f"pixels[:h, :w] = image[:{height}, :{width}]\n"])
    lines.append(f"\n{getsource(start_of)}")
    for start, length, room in (("top", "h", height), ("left", "w", width)):
        lines.append(f"{start} = start_of({length}, {room}, {rule.placement!r})")
    lines.append(f"image = image[max(-top, 0) : {height} - top, max(-left, 0) : {width} - left]")
    return "\n".join([*lines, "pixels[max(top, 0) : top + h, max(left, 0) : left + w] = image\n"])


def warped(model: ImageModel, padding: float = 1, *, align_corners: bool = False) -> str:
    """The same for a model that cuts out a box."""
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


def _new_size(rule: Preprocess) -> str:
    goal = goal_size(rule, rule.size)
    if rule.resize == "crop-first":
        return (
            f"\n{getsource(central_square)}\n"
            "top, left, bottom, right = "
            f"central_square(h, w, {rule.crop_fraction}, {rule.placement!r})\n"
            f"image = image[top:bottom, left:right]\nh, w = {goal}"
        )
    if rule.resize == "stretch":
        return f"h, w = {goal}"
    call = f"resized_size(h, w, {goal}, {rule.resize!r}, {rule.enlarges})"
    return f"\n{getsource(resized_size)}\nh, w = {call}"


def _resize(rule: Preprocess) -> str:
    def named(method: str) -> str:
        if rule.library == "opencv":
            return f"cv2.INTER_{_OPENCV.get(method, method.upper())}"
        return f"Image.Resampling.{'BOX' if method == 'area' else method.upper()}"

    method = named(rule.interpolation)
    if rule.shrinking_interpolation:
        method = f"{named(rule.shrinking_interpolation)} if 3 * h * w < image.size else {method}"
    if rule.library == "opencv":
        image = "np.float32(image)" if rule.floats else "image"
        return f"image = cv2.resize({image}, (w, h), interpolation={method})"
    resized = f"np.asarray(Image.fromarray(image).resize((w, h), {method}))"
    if rule.floats:
        plane = f"Image.fromarray(np.float32(image[..., c])).resize((w, h), {method})"
        resized = f"np.dstack([{plane} for c in range(3)])"
    return f"from PIL import Image  # it gives other pixels than OpenCV\nimage = {resized}"
