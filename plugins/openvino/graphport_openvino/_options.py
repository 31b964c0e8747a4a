import re

from pydantic import field_validator

from graphport.plugin import Options, option

#: OpenVINO's properties that one of our options decides, so that the two cannot disagree.
_DECIDED_BY = {
    "INFERENCE_PRECISION_HINT": "--precision",
    "EXECUTION_MODE_HINT": "--precision",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "--precision",
    "INFERENCE_NUM_THREADS": "--threads",
    "DEVICE_ID": "--openvino-device",
}


class DeviceOptions(Options):
    commands = ("convert", "load", "run", "verify", "eval")

    openvino_device: str | None = option(
        None,
        "OpenVINO's device, such as CPU or GPU.1. Default: the bundle's, else CPU.",
        metavar="NAME",
    )
    openvino_option: tuple[str, ...] = option(
        (),
        "A property of that device, such as ENABLE_CPU_PINNING=YES; repeat for several.",
        metavar="KEY=VALUE",
    )
    openvino_shapes: int | None = option(
        None,
        "How many input shapes of a model with dynamic axes get a faster compiled model of their "
        "own. Default: 12, and fewer for large models.",
        metavar="N",
        ge=0,
    )

    @field_validator("openvino_device")
    @classmethod
    def _one_device(cls, name: str | None) -> str | None:
        if name is None:
            return None
        if re.match("AUTO|MULTI|HETERO|BATCH", name.upper()):
            raise ValueError("it would choose among devices unasked, so name one of them")
        if not re.fullmatch(r"[A-Z]+(\.[0-9]+)?", name.upper()):
            raise ValueError("write it as CPU, GPU or GPU.N")
        return name.upper()

    @field_validator("openvino_option")
    @classmethod
    def _pairs(cls, settings: tuple[str, ...]) -> tuple[str, ...]:
        for key, equals, _ in (setting.partition("=") for setting in settings):
            if not (key and equals):
                raise ValueError("write it as KEY=VALUE")
            if key in _DECIDED_BY:
                raise ValueError(f"{_DECIDED_BY[key]} decides that")
        return settings


class FileOptions(Options):
    openvino_input_shape: tuple[str, ...] = option(
        (),
        "The shape that the IR states for an input with dynamic axes, such as 1x3x640x640, for "
        "programs that read it there; one for each input. -1 leaves an axis open.",
        metavar="SHAPE",
    )

    @field_validator("openvino_input_shape")
    @classmethod
    def _lengths(cls, shapes: tuple[str, ...]) -> tuple[str, ...]:
        lengths = (length for shape in shapes for length in shape.split("x"))
        if not all(re.fullmatch("-1|[1-9][0-9]{0,8}", length) for length in lengths):
            raise ValueError("join lengths from 1 up, or -1, with x")
        return shapes
