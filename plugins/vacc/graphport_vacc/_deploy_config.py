"""VACC's part of a deploy config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from graphport.plugin import RequestError, note

#: mmdeploy gives these to the compiler, whatever its config says.
_ALWAYS = ("opt_level=2", "mem_inplace=true", "stream_mode=true", "enable_float_to_half=true")


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class _Quantization(_Section):
    """With mmdeploy's defaults."""

    dtype: Literal["fp16", "int8"] = "fp16"
    data_transmode: NonNegativeInt = 1
    cluster_mode: NonNegativeInt = 0
    calibrate_mode: Literal["percentile", "kl_divergence", "max", "mse"] = "percentile"
    weight_scale: Literal["max", "power2"] | None = None
    per_channel: bool = False
    skip_conv_layers: tuple[NonNegativeInt, ...] = ()
    calib_num: PositiveInt | None = None


class _Common(_Section):
    name: str = Field("end2end", pattern=r"^\w[\w.+-]*$")
    vdsp_params_info: dict[str, int | float] | None = None


class _Input(_Section):
    shape: dict[str, tuple[PositiveInt, Literal[3], PositiveInt, PositiveInt]] = Field(
        min_length=1, max_length=1
    )
    qconfig: _Quantization = _Quantization()


class _Backend(_Section):
    type: str
    common_config: _Common = _Common()
    model_inputs: tuple[_Input]


class _Sections(BaseModel):
    """Other names at the top are the config's own variables."""

    backend_config: _Backend


def read_config(sections: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    if device not in (None, "cpu"):
        raise RequestError(f"--device cannot be {device!r} for VACC.", "Leave it out.")
    config = _validate(sections).backend_config
    (entry,) = config.model_inputs
    ((batch, _, height, width),) = entry.shape.values()
    given = entry.qconfig
    for_int8 = {
        "calibrate_mode": ("vacc_calibrate_mode", given.calibrate_mode),
        "weight_scale": ("vacc_weight_scale", given.weight_scale),
        "per_channel": ("vacc_per_channel", given.per_channel),
        "skip_conv_layers": ("vacc_skip_conv", given.skip_conv_layers),
        "calib_num": ("count", given.calib_num),
    }
    if given.dtype != "int8" and (ignored := sorted(given.model_fields_set & set(for_int8))):
        note(f"With the dtype {given.dtype}, qconfig's {', '.join(ignored)} changes nothing.")
    return {
        "precision": given.dtype,
        "size": (height, width),
        "batch": batch,
        "vacc_name": config.common_config.name,
        "vacc_vdsp": config.common_config.vdsp_params_info,
        "vacc_cluster_mode": given.cluster_mode,
        "vacc_transport_mode": given.data_transmode,
        "vacc_set": tuple(f"compile.{each}" for each in _ALWAYS),
        # mmdeploy's configs say themselves where the graph ends.
        "vacc_postprocessing": True,
        **(dict(for_int8.values()) if given.dtype == "int8" else {}),
    }


def _validate(sections: Mapping[str, Any]) -> _Sections:
    try:
        return _Sections.model_validate(sections)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise RequestError(
                f"The vacc backend has no use for {key} in a deploy config.",
                "Check its spelling, or remove it.",
            ) from error
        problem = "is missing" if first["type"] == "missing" else f"cannot be {first['input']!r}"
        raise RequestError(
            f"The deploy config's {key} {problem}.",
            f"{first['msg'].replace('Input should', 'It should')}. VACC takes one entry in "
            "model_inputs, with a shape such as dict(input=[1, 3, 224, 224]).",
        ) from error
