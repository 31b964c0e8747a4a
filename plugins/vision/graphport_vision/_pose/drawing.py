"""Drawing poses."""

from __future__ import annotations

import numpy as np
from PIL import Image

from graphport_vision._drawing import Pen, colour_of
from graphport_vision._pose.description import Skeleton
from graphport_vision._pose.result import Poses

_DRAWN_FROM = 0.3


def draw_poses(picture: Image.Image, poses: Poses, skeleton: Skeleton) -> None:
    pen, far = Pen(picture), 2 * max(picture.size)
    radius = 2 * pen.width
    for index in reversed(range(len(poses))):  # the best ones on top
        colour = colour_of(index)
        x1, y1, x2, y2 = poses.boxes[index].tolist()
        pen.draw.rectangle((x1, y1, x2, y2), outline=colour, width=pen.width)
        pen.caption(x1, y1 - pen.line_height, f"{poses.scores[index]:.2f}", colour)
        points = poses.keypoints[index]
        sure = (poses.keypoint_scores[index] >= _DRAWN_FROM) & (np.abs(points) < far).all(1)
        for link in map(list, skeleton.links):
            if sure[link].all():
                pen.draw.line(points[link].ravel().tolist(), fill=colour, width=pen.width + 1)
        for x, y in points[sure].tolist():
            pen.draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill="red")
