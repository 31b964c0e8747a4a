"""A plugin as an outsider would write it: faults to plant, toy networks, and a backend."""

import ctypes
import os
import shutil
import time
from pathlib import Path

import numpy as np

from graphport.plugin import (
    Artifact,
    Availability,
    Backend,
    Capabilities,
    Claim,
    Loader,
    Options,
    Pass,
    UnavailableError,
    deferred,
    hookimpl,
    option,
)

GRAPHPORT_API = 1


class LabOptions(Options):
    fault: str | None = option(None, "A fault to plant in the [finished] graph.")


def plant(graph, conversion):
    fault = conversion.request.read(LabOptions).fault
    return deferred(f"support.faults:{fault}")(graph) if fault else graph


class CardOptions(Options):
    card_mood: str = option("fine", "How the card's compiler behaves.")


def compile_for_card(artifact, request):
    mood = request.read(CardOptions).card_mood
    print("noise from Python")
    os.write(1, b"noise from native code\n")
    (artifact.folder / "model.card").write_bytes(b"half")
    if mood == "segfault":
        ctypes.string_at(0)
    if mood == "quit":
        os._exit(0)
    if mood == "raise":
        raise RuntimeError("the card is on fire")
    if mood == "hang":
        Path(os.environ["LAB_PID_FILE"]).write_text(f"{os.getpid()}\n")
        time.sleep(600)
    if mood == "hang-natively":  # with the interpreter's lock held
        Path(os.environ["LAB_PID_FILE"]).write_text(f"{os.getpid()}\n")
        ctypes.PyDLL(None).sleep(600)
    shutil.copy(artifact.model, artifact.folder / "model.card")
    return {"samples": len(artifact.calibration)}


def prepare_for_card(artifact, request):
    for kind in ("examples", "calibration"):
        for number, feeds in enumerate(getattr(artifact, kind)):
            np.savez(artifact.folder / f"{kind}{number}.npz", **feeds)
    return {"precision": artifact.precision}


class CardRunner:
    def __init__(self, artifact: Artifact, request):
        import onnxruntime

        if artifact.prepared_only:
            raise UnavailableError(
                f"It is yet to be built at {artifact.built['precision']}.", "Do."
            )
        self.session = onnxruntime.InferenceSession(str(artifact.folder / "model.card"))
        delays = {
            "1": {"fp32": 0.1, "fp16": 0.05},
            "reduced": {"fp16": 0.02, "int8": 0.02},
        }.get(os.environ.get("LAB_CARD_SLOW"), {})
        self.delay = delays.get(artifact.precision, 0)
        self.gain = np.float32(os.environ.get("LAB_CARD_GAIN", 1))

    def run(self, feeds):
        time.sleep(self.delay)
        feeds = {name: array * self.gain for name, array in feeds.items()}
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feeds), strict=True))

    def close(self):
        del self.session


def card_availability(request):
    lacks = os.environ.get("LAB_LACKS", "")
    return Availability(
        can_compile=lacks != "compiler",
        can_run=lacks != "card",
        detail=f"There is no {lacks} here." if lacks else "",
        fix=f"Get a {lacks}." if lacks else "",
    )


@hookimpl
def graphport_passes():
    yield Pass(name="fault", summary="plants a fault", options=(LabOptions,), run=plant)


@hookimpl
def graphport_backends():
    card = {
        "options": (CardOptions,),
        "availability": card_availability,
        "compile": compile_for_card,
        "open": CardRunner,
    }
    yield Backend(name="card", summary="a compiling backend", **card)
    limits = Capabilities(
        dynamic_shapes=False,
        max_opset=13,
        unsupported_operators=frozenset({"NonMaxSuppression", "Loop"}),
    )
    yield Backend(name="oldcard", summary="a limited one", capabilities=limits, **card)
    precisions = frozenset({"fp32", "fp16", "int8"})
    strict = Capabilities(
        precisions=precisions,
        symmetric_int8=True,
        float_bias=True,
        custom_domains=frozenset({"lab"}),
    )
    yield Backend(name="strictcard", summary="one with a form of Q/DQ", capabilities=strict, **card)
    own = Capabilities(precisions=precisions - {"fp32"}, quantizes=True)
    yield Backend(
        name="owncard",
        summary="one that quantizes by itself",
        capabilities=own,
        prepare=prepare_for_card,
        **card,
    )


@hookimpl
def graphport_loaders():
    yield Loader(
        name="toy",
        summary="toy:NAME",
        claim=lambda source: Claim.SPECIFIC if source.text.startswith("toy:") else Claim.NONE,
        load=deferred("support.toys:load"),
    )
    yield Loader(
        name="lab-painter",
        summary="the toy segmenter, by --loader",
        claim=lambda source: Claim.NONE,
        load=deferred("support.painter:load"),
    )
