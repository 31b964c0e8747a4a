"""Videos in which a photo moves, so that each frame has results of its own."""

from fractions import Fraction

import av
import cv2
import numpy as np

from support import PHOTOS


def frames(count, size=(96, 160)):
    photo = cv2.resize(cv2.imread(str(PHOTOS[0])), size[::-1], interpolation=cv2.INTER_AREA)
    return (np.roll(photo, 3 * number, 1) for number in range(count))


def write(
    path,
    count=12,
    codec="h264",
    *,
    size=(96, 160),
    times=None,
    sound=0,
    turn=0,
    encoder=(),
    **options,
):
    """``times`` are in milliseconds, ``sound`` is in seconds, and ``turn`` in degrees."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, dict(encoder))
        stream.height, stream.width = size
        stream.pix_fmt = {"mjpeg": "yuvj420p", "ffv1": "bgr0"}.get(codec, "yuv420p")
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn)
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        for number, pixels in enumerate(frames(count, size)):
            frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "f4"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return path


def trim(source, path, packets):
    """Without its first ``packets``, and not encoded again."""
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in list(old.demux())[packets:-1]:
            packet.stream = stream
            new.mux(packet)
    return path


def read(path):
    """With OpenCV, which shares no code with graphport's reader but FFmpeg's."""
    capture, found = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        found.append(frame)
    return found
