"""The flags that this plugin owns."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Json, NonNegativeInt, StringConstraints

from graphport.plugin import Options, option

_Setting = Annotated[str, StringConstraints(pattern=r"^(compile|quantize)\.\w+=.+$")]
_Numbers = dict[str, int | float]


class CompilerOptions(Options):
    vacc_name: str | None = option(
        None,
        "Name for the compiled files. Default: vamc's own, mod.",
        metavar="NAME",
        pattern=r"^\w[\w.+-]*$",
    )
    vacc_cluster_mode: NonNegativeInt = option(0, "vamc's cluster_mode.", metavar="N")
    vacc_transport_mode: NonNegativeInt = option(1, "vamc's data_transport_mode.", metavar="N")
    vacc_set: tuple[_Setting, ...] = option(
        (),
        "Another key of vamc's config, such as compile.opt_level=2 or "
        "quantize.overflow_adaptive=1; repeat for several.",
        metavar="KEY=VALUE",
    )
    vacc_vdsp: _Numbers | Json[_Numbers] | None = option(
        None,
        "mmdeploy's vdsp_params_info, for pre-processing on the card. It is stored beside the "
        "compiled files.",
        metavar="JSON",
    )
    vacc_postprocessing: bool = option(
        False, "Let --outputs add post-processing to the graph. vamc may not support it."
    )


class QuantizerOptions(Options):
    vacc_calibrate_mode: Literal["percentile", "kl_divergence", "max", "mse"] = option(
        "percentile", "How vamc finds the ranges for INT8."
    )
    vacc_per_channel: bool = option(True, "Give each channel of a weight its own INT8 scale.")
    vacc_weight_scale: Literal["max", "power2"] | None = option(
        None, "How vamc scales INT8 weights. Default: its own choice."
    )
    vacc_skip_conv: tuple[NonNegativeInt, ...] = option(
        (), "Index of a convolution to leave out of INT8; repeat for several.", metavar="N"
    )
