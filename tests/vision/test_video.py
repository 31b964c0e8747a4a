"""Videos in `run`, streams in Python, encoded bytes and HEIC photos."""

import io
import itertools
import json
import struct
import sys
import threading

import av
import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

import graphport
from graphport import RequestError
from support import PHOTOS, videos
from support.running import cli, cli_json


@pytest.fixture(scope="module")
def predictor(detector):
    with graphport.load(detector) as loaded:
        yield loaded


def assert_equal_results(found, wanted):
    assert len(found) == len(wanted) > 0
    for ours, theirs in zip(found, wanted, strict=True):
        assert len(theirs) > 0
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1e-2)


def test_each_frame_has_an_entry_with_its_own_results(detector, predictor, tmp_path):
    clip = videos.write(tmp_path / "a: clïp.mkv", 5, "ffv1")
    *entries, photo = cli_json("run", detector.path, clip.name, PHOTOS[0], cwd=tmp_path)
    assert [(each["image"], each["frame"]) for each in entries] == [
        (clip.name, n) for n in range(5)
    ]
    assert "frame" not in photo
    for entry, frame in zip(entries, videos.frames(5), strict=True):
        boxes = [each["box"] for each in entry["detections"]]
        np.testing.assert_allclose(boxes, predictor(frame).boxes, atol=1e-2)
    assert f"{clip}, frame 4\n" in cli("run", detector.path, clip).stdout


WHOLE = {
    "a.mp4": {},
    "a.MOV": {"sound": 3},
    "a.mkv": {"sound": 3},
    "a.avi": {"codec": "mpeg4"},
    "b.avi": {},
    "a.webm": {"codec": "libvpx"},
    "a.ts": {"sound": 1},
    "a.flv": {},
    "a.mpg": {"codec": "mpeg2video"},
    "a.h264": {},
    "a.mjpeg": {"codec": "mjpeg"},
    "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "varying.mp4": {"times": [n * n * 20 for n in range(12)]},
    "varying.mkv": {"times": [n * n * 20 for n in range(12)]},
    "late.mkv": {"times": [5000 + n * 40 for n in range(12)]},
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_video_gives_all_of_its_frames(name, predictor, tmp_path):
    assert len(predictor(videos.write(tmp_path / name, **WHOLE[name]))) == 12


@pytest.mark.parametrize(("name", "packets"), [("a.mp4", 19), ("a.ts", 7), ("a.h264", 7)])
def test_a_video_that_starts_with_frames_which_need_earlier_ones(
    name, packets, predictor, tmp_path
):
    settings = {
        "x264-params": "open-gop=1:scenecut=0:bframes=3:b-adapt=0:keyint=22:repeat-headers=1"
    }
    whole = videos.write(tmp_path / "whole.mp4", 60, encoder=settings)
    found = predictor(videos.trim(whole, tmp_path / name, packets))
    assert_equal_results(found[-38:], predictor(whole)[22:])


def test_files_that_were_joined_or_written_to_a_pipe(predictor, tmp_path):
    (tmp_path / "joined.ts").write_bytes(videos.write(tmp_path / "a.ts").read_bytes() * 2)
    assert len(predictor(tmp_path / "joined.ts")) == 24
    data = bytearray(videos.write(tmp_path / "a.avi", codec="mjpeg").read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 2**30)
    (tmp_path / "a.avi").write_bytes(data)
    assert len(predictor(tmp_path / "a.avi")) == 12


def test_missing_packets_of_a_live_stream(predictor, tmp_path):
    clip = videos.write(tmp_path / "a.ts", 60, encoder={"g": "10", "bf": "0", "sc_threshold": "0"})
    with av.open(str(clip)) as container:
        packets, data = list(container.demux()), clip.read_bytes()
    clip.write_bytes(data[: packets[25].pos] + data[packets[40].pos :])
    with pytest.raises(RequestError, match="after 25 good frames"):
        predictor(clip)
    clip.write_bytes(data[:-100])
    with pytest.raises(RequestError, match="cut off"):
        predictor(clip)


def test_a_hole_that_the_reader_would_skip(predictor, tmp_path):
    clip = videos.write(tmp_path / "a.mkv", 120, "mjpeg", cluster_time_limit="200")
    with av.open(str(clip)) as container:
        packets = list(container.demux())
    data, start, end = (
        bytearray(clip.read_bytes()),
        packets[49].pos + packets[49].size + 4,
        packets[80].pos,
    )
    data[start:end] = bytes(end - start)
    clip.write_bytes(data)
    with pytest.raises(RequestError, match="after 50 good frames"):
        predictor(clip)


@pytest.mark.parametrize("turn", [90, 180, -90])
def test_a_phones_video_is_turned_upright(turn, predictor, tmp_path):
    clip = videos.write(tmp_path / "phone.mp4", 1, "ffv1", turn=turn)
    (shown,) = videos.read(clip)
    assert shown.shape[:2] == ((96, 160) if turn == 180 else (160, 96))
    assert_equal_results(predictor(clip), [predictor(shown)])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mjpeg"}),
        ("a.webm", {"codec": "libvpx"}),
    ],
)
@pytest.mark.parametrize("between_frames", [False, True])
def test_a_video_that_is_cut_off(name, settings, between_frames, predictor, tmp_path):
    clip = videos.write(tmp_path / name, 40, **settings)
    whole = predictor(clip)
    with av.open(str(clip)) as container:
        packet = list(container.demux())[25]
    clip.write_bytes(clip.read_bytes()[: packet.pos + (0 if between_frames else packet.size // 2)])
    found = []
    with pytest.raises(RequestError, match="damaged or cut off") as error:
        found.extend(predictor.stream(clip))
    assert f"after {len(found)} good frames" in error.value.cause
    assert 20 <= len(found) <= 25
    assert_equal_results(found, whole[: len(found)])


def test_damage_in_the_middle_gives_the_good_frames_and_then_an_error(detector, tmp_path):
    clip = videos.write(tmp_path / "a.mp4", 40, "mpeg4")
    with av.open(str(clip)) as container:
        packet = list(container.demux())[24]
    data, start = bytearray(clip.read_bytes()), packet.pos + packet.size // 3
    data[start : start + packet.size // 3] = bytes(packet.size // 3)
    clip.write_bytes(data)
    flags = "--json", "--draw", tmp_path / "drawn"
    done = cli("run", detector.path, clip, PHOTOS[0], *flags, status=2)
    *good, error, photo = json.loads(done.stdout)
    assert [each["frame"] for each in good] == list(range(24))
    assert error == {"image": str(clip), "error": error["error"]}
    assert "after 24 good frames" in done.stderr
    assert photo["detections"]
    assert len(videos.read(tmp_path / "drawn/a.mp4")) == 24


def test_files_that_are_no_videos(predictor, tmp_path):
    other = videos.write(tmp_path / "other.ts")
    lists = {
        "concat.mp4": f"ffconcat version 1.0\nfile {other.name}\n",
        "playlist.mp4": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other}\n#EXT-X-ENDLIST\n",
        "text.avi": "no video\n" * 100,
    }
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(RequestError, match="is not a video"):
            predictor(tmp_path / name)
    (tmp_path / "empty.mp4").touch()
    for name, message in (("empty.mp4", "empty"), ("missing.mp4", "Cannot read")):
        with pytest.raises(RequestError, match=message):
            predictor(tmp_path / name)
    with pytest.raises(RequestError, match="is a video"):
        predictor([other])


@pytest.mark.parametrize(
    ("asked", "written"),
    [("drawn", "drawn/a.ts.mp4"), *((f"b.{each}",) * 2 for each in ("mkv", "avi", "webm"))],
)
def test_drawing_to_a_video(asked, written, detector, tmp_path):
    clip = videos.write(tmp_path / "a.ts")
    for _ in range(2):  # it may replace its own work
        cli("run", detector.path, clip, "--draw", tmp_path / asked, "--min-score", 0)
    cv2.imwrite(str(tmp_path / "last.png"), videos.read(clip)[-1])
    cli("run", detector.path, tmp_path / "last.png", "--draw", tmp_path / "one", "--min-score", 0)
    drawn, wanted = videos.read(tmp_path / written), cv2.imread(str(tmp_path / "one/last.png"))
    assert len(drawn) == 12
    plain = cv2.absdiff(videos.read(clip)[-1], wanted).mean()
    assert cv2.absdiff(drawn[-1], wanted).mean() < plain / 2
    assert len(graphport.load(detector)(tmp_path / written)) == 12


def test_a_drawn_video_keeps_its_times_and_takes_odd_sides(detector, tmp_path):
    times = [0, 40, 50, 300, 340]
    clip = videos.write(tmp_path / "a.mkv", 5, "ffv1", size=(95, 161), times=times)
    cli("run", detector.path, clip, "--draw", tmp_path / "b.mp4")
    with av.open(str(tmp_path / "b.mp4")) as container:
        assert [round(1000 * frame.time) for frame in container.decode()] == times


def test_drawing_never_costs_a_video_of_the_users(detector, tmp_path):
    clip, other = (videos.write(tmp_path / name, 2) for name in ("a.mp4", "b.mp4"))
    before = clip.read_bytes(), other.read_bytes()
    for inputs, place, message in (
        ([clip], tmp_path, "over the input"),
        ([clip], clip, "over the input"),
        ([clip], other, "would write over"),
        ([clip, other], tmp_path / "c.mp4", "cannot write these"),
        ([PHOTOS[0]], tmp_path / "c.mp4", "cannot write these"),
    ):
        assert message in cli("run", detector.path, *inputs, "--draw", place, status=2).stderr
    assert (clip.read_bytes(), other.read_bytes()) == before


def test_a_folders_videos_count_if_it_has_no_images(detector, tmp_path):
    videos.write(tmp_path / "a.mp4", 2)
    assert [each["frame"] for each in cli_json("run", detector.path, tmp_path)] == [0, 1]
    (tmp_path / "b.jpg").write_bytes(PHOTOS[0].read_bytes())
    done = cli("run", detector.path, tmp_path, "--json")
    assert len(json.loads(done.stdout)) == 1
    assert "Left out 1 videos" in done.stderr


def test_arrays_bytes_and_generators(predictor):
    frames = list(videos.frames(11))
    wanted, encoded = predictor(frames), [cv2.imencode(".png", f)[1].tobytes() for f in frames]
    assert_equal_results(predictor(np.stack(frames)), wanted)
    assert_equal_results([predictor(bytearray(encoded[0]))], wanted[:1])
    for source in (np.stack(frames), iter(encoded), frames):
        assert_equal_results(list(predictor.stream(source)), wanted)
    array = cv2.imencode(".png", frames[0])[1].ravel()
    assert_equal_results(predictor([array, array[:, None]]), wanted[:1] * 2)
    assert list(predictor.stream([])) == []


def test_a_camera_may_use_its_buffer_again(predictor):
    def camera():
        buffer = np.empty((96, 160, 3), np.uint8)
        for frame in videos.frames(20):
            buffer[:] = frame
            yield buffer

    assert_equal_results(list(predictor.stream(camera())), predictor(list(videos.frames(20))))


def test_a_stream_reads_ahead_but_not_far_and_stops_with_its_reader(predictor):
    (frame,), read, ahead = videos.frames(1), [], threading.Event()

    def endless():
        for number in itertools.count():
            read.append(threading.current_thread())
            if number == 1:
                ahead.set()
            yield frame

    stream = predictor.stream(endless())
    next(stream)
    assert ahead.wait(60)
    for _ in range(50):
        next(stream)
    stream.close()
    assert len(read) <= 51 + 2 * 8
    assert read[0] is not threading.current_thread()
    assert not read[0].is_alive()


def test_a_result_does_not_wait_for_the_next_frame(predictor):
    seen = threading.Semaphore(0)

    def live():
        for frame in videos.frames(3):
            yield frame
            assert seen.acquire(timeout=60)

    assert [seen.release() for _ in predictor.stream(live())] == [None] * 3


def test_a_bad_frame_comes_after_the_results_of_the_good_ones(predictor):
    found = []
    with pytest.raises(RequestError, match="These bytes are not an image"):
        found.extend(predictor.stream([*videos.frames(3), b"no image"]))
    assert len(found) == 3


@pytest.mark.parametrize(
    "one", [str(PHOTOS[0]), PHOTOS[0], b"a", bytearray(9), np.zeros((9, 9, 3), "u1")]
)
def test_one_image_is_no_stream(one, predictor):
    with pytest.raises(RequestError, match="call the predictor itself"):
        predictor.stream(one)


def heic(orientation=1):
    (frame,), file, exif = videos.frames(1), io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    picture = pillow_heif.from_bytes("RGB", (160, 96), frame[..., ::-1].tobytes())
    picture.save(file, quality=-1, chroma=444, matrix_coefficients=0, exif=exif.tobytes())
    return frame, file.getvalue()


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (6, -1)])
def test_heic_photos(orientation, turns, detector, predictor, tmp_path):
    frame, data = heic(orientation)
    (tmp_path / "IMG_1.HEIC").write_bytes(data)
    (entry,) = cli_json("run", detector.path, tmp_path, "--draw", tmp_path.with_name("drawn"))
    wanted = predictor(np.rot90(frame, turns))
    np.testing.assert_allclose([each["box"] for each in entry["detections"]], wanted.boxes)
    with pytest.raises(RequestError, match="damaged"):
        predictor(data[: len(data) // 2])


def test_a_missing_library_is_named(predictor, tmp_path, monkeypatch):
    (_, photo), clip = heic(), videos.write(tmp_path / "a.mp4", 1)
    for module, item, package in (("pillow_heif", photo, "pillow-heif"), ("av", clip, "av")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(graphport.GraphportError, match=f"pip install {package}"):
            predictor(item)
