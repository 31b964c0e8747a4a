from typing import Literal

from graphport.plugin import Options, option


class SimplifyOptions(Options):
    topic = "general"

    simplify: bool = option(True, "Simplify the network with onnxsim.")


class FloatOptions(Options):
    topic = "quantize"

    keep_float: tuple[str, ...] = option(
        (), "A layer or an operator to leave in FP32; repeat for several.", metavar="NAME"
    )


class Int8Options(Options):
    topic = "quantize"

    calibration_method: Literal["mse", "equalized", "minmax", "percentile", "mean-max"] | None = (
        option(
            None,
            "How INT8 ranges are chosen. Default: methods are tried until one meets --max-drop.",
        )
    )
    full_range: bool = option(
        False, "Use 8 bits for INT8 weights, not 7. Only for Arm CPUs and x86 CPUs with VNNI."
    )
