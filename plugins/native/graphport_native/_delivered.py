"""The header and the library that a bundle gets, and the check that runs that very library."""

from __future__ import annotations

import ctypes
import platform
import shutil
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphport.graphs import interface_of
from graphport.plugin import (
    Artifact,
    Check,
    Interface,
    Request,
    Session,
    run_isolated,
    scratch_folder,
)
from graphport_native._build import full_target, link
from graphport_native._ends import described
from graphport_native._options import NativeOptions
from graphport_native._runner import EngineRunner, detection_type, table_file
from graphport_native._table import Table, Task
from graphport_vision import Detector
from graphport_vision.pictures import adapter_of

_SOURCES = Path(__file__).with_name("delivered")
#: In pixels, and in scores. The two sides round their last steps differently.
_SAME_PLACE, _SAME_SCORE = 1e-2, 1e-5


def library_file(artifact: Artifact) -> Path:
    return artifact.folder / f"lib{artifact.model.stem}.so"


def write_library(artifact: Artifact, request: Request, interface: Interface, table: Table) -> str:
    """Returns its target."""
    head, target = table.head, full_target(request.read(NativeOptions).native_target)
    settings = {
        "CLASSES": head.classes,
        "MAX_DETECTIONS": head.max_detections,
        "KEYPOINTS": head.keypoints,
        "KEYPOINT_SCORES": int(head.has_keypoint_scores),
    }
    settings = {name: value for name, value in settings.items() if value}
    if head.task is Task.TENSORS:
        takes_bytes = int(interface.inputs[0].dtype == "uint8")
        settings = {"INPUT_CHANNELS": table.input_channels, "TAKES_BYTES": takes_bytes}
        settings["OUTPUTS"] = len(table.outputs)
    lines = "\n".join(f"#define MODEL_{name} {value}" for name, value in settings.items())
    header = (_SOURCES / "model.h").read_text("utf-8").replace("/* SETTINGS */", lines)
    names = (label.replace("\0", "").encode(errors="replace") for label in interface.labels)
    with scratch_folder() as scratch:
        for path in (scratch / "model.h", artifact.folder / f"{artifact.model.stem}.h"):
            path.write_text(header, "utf-8")
        (scratch / "labels").write_bytes(b"".join(name + b"\0" for name in names))
        shutil.copy(table_file(artifact), scratch / "model.layers")
        link(target, Path(shutil.copy(_SOURCES / "model.c", scratch)), library_file(artifact))
    return target


def check_library(artifact: Artifact, request: Request) -> list[Check]:
    """The other checks are of the installed engine. The library must give the same, from photos."""
    target, check = artifact.built["target"], partial(Check, name="library", backend="native")
    if target.partition(".")[0] != full_target().partition(".")[0]:
        why = f"it is for {target}. Its layers were checked on {platform.machine()}"
        return [check(status="not run", detail=why)]
    own = Artifact(artifact.model, artifact.folder, built=artifact.built, few_runs=True)
    outcomes, _ = run_isolated(partial(_compare, own))
    if wrong := [name for name, agrees in outcomes if not agrees]:
        return [check(status="failed", detail=f"it differs from the verified model on {wrong[0]}")]
    return [check(status="passed", detail=f"as the verified model, on {len(outcomes)} inputs")]


def _compare(artifact: Artifact) -> list[tuple[str, bool]]:
    interface = interface_of(onnx.load(artifact.model))
    assert interface
    library, handle = ctypes.CDLL(str(library_file(artifact).absolute())), ctypes.c_void_p()
    if library.model_open(ctypes.byref(handle), 2):
        return [("opening", False)]
    with closing(EngineRunner(artifact, Request())) as runner:
        compare = _on_images if described(interface.description) else _on_noise
        return list(compare(library, handle, interface, runner))


def _on_images(
    library: Any, handle: Any, interface: Interface, runner: EngineRunner
) -> Iterator[tuple[str, bool]]:
    adapter, session = adapter_of(interface), Session(runner, interface, None)
    model = described(interface.description)
    photos = adapter.examples()
    for photo in (*photos, photos[0][::3, ::2], photos[0].repeat(2, 0).repeat(3, 1)):
        image = np.ascontiguousarray(photo)
        sample, (height, width) = adapter.prepare(image), image.shape[:2]
        wanted: Any = adapter.interpret(session.run([adapter.feed(sample)])[0], sample)
        arguments = handle, _address(image), width, height, ctypes.c_size_t(3 * width)
        if isinstance(model, Detector):
            kind = detection_type(model.decoding.keypoints, model.decoding.keypoint_scores)
            rows, count = np.zeros(model.selection.max_detections, kind), ctypes.c_int()
            status = library.model_detect(
                *arguments, _address(rows), len(rows), ctypes.byref(count)
            )
            agrees = _same_detections(rows[: count.value], wanted)
        else:
            scores = np.zeros(len(wanted), np.float32)
            status = library.model_classify(*arguments, _address(scores))
            agrees = np.allclose(scores[wanted.labels], wanted.scores, atol=_SAME_SCORE)
        yield f"an image of {height}x{width}", agrees and not status


def _same_detections(rows: Any, wanted: Any) -> bool:
    limits = {"boxes": _SAME_PLACE, "keypoints": _SAME_PLACE}
    pairs = {name: (rows[name], getattr(wanted, name)) for name in rows.dtype.names}
    return len(rows) == len(wanted) and all(
        np.allclose(found, other, atol=limits.get(name, _SAME_SCORE))
        for name, (found, other) in pairs.items()
        if other is not None
    )


def _on_noise(
    library: Any, handle: Any, interface: Interface, runner: EngineRunner
) -> Iterator[tuple[str, bool]]:
    (spec,) = interface.inputs
    shape = spec.shape_at({name: axis.traced for name, axis in interface.axes.items()})
    noise = np.random.default_rng(0).uniform(
        0, 255 if spec.dtype == "uint8" else 1, (1, *shape[1:])
    )
    noise = noise.astype(spec.dtype)
    wanted = list(runner.run({spec.name: noise}).values())
    found = [np.zeros_like(each) for each in wanted]
    height, width = shape[1:3] if spec.dtype == "uint8" else shape[2:]
    places = np.array([each.ctypes.data for each in found], np.uintp)
    status = library.model_run(handle, _address(noise), width, height, _address(places))
    yield "noise", not status and all(map(partial(np.array_equal, equal_nan=True), found, wanted))


def _address(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)
