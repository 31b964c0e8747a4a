"""The test pipeline, which in every YOLO-World config is one letterbox."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, field_validator, model_validator

from graphport_yolo_world._config.sections import Section, without_scope

_Side = Annotated[int, Field(ge=32, le=16384, multiple_of=32)]
# They read the file, its annotations or its texts, or pack the result; none changes a pixel.
_PLUMBING = {
    "LoadImageFromFile",
    "LoadImageFromNDArray",
    "LoadAnnotations",
    "LoadText",
    "PackDetInputs",
}


class _Resize(Section):
    fixed: ClassVar[Mapping[str, Any]] = {"keep_ratio": True}

    #: Width and height.
    scale: tuple[_Side, _Side] = (640, 640)

    @field_validator("scale", mode="before")
    @classmethod
    def _square(cls, scale: Any) -> Any:
        return (scale, scale) if isinstance(scale, int) else scale


class _Pad(_Resize):
    # After the first step there is nothing left to enlarge.
    ignored = ("allow_scale_up",)
    fixed: ClassVar[Mapping[str, Any]] = dict.fromkeys(
        ("use_mini_pad", "stretch_only", "half_pad_param"), False
    )

    pad_val: int = Field(0, ge=0, le=255)

    @field_validator("pad_val", mode="before")
    @classmethod
    def _of_the_image(cls, value: Any) -> Any:
        return value.get("img", 0) if isinstance(value, dict) else value


class Letterbox(BaseModel):
    resize: _Resize = Field(default_factory=_Resize)
    pad: _Pad = Field(default_factory=lambda: _Pad(pad_val=114))
    upright: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_steps(cls, steps: Any) -> Any:
        if not isinstance(steps, list | tuple) or not all(isinstance(s, dict) for s in steps):
            return steps
        upright = all(step.get("color_type") != "color_ignore_orientation" for step in steps)
        steps = [step for step in steps if without_scope(step.get("type")) not in _PLUMBING]
        kinds = [without_scope(step.get("type")) for step in steps]
        if kinds != ["YOLOv5KeepRatioResize", "LetterResize"]:
            raise ValueError(
                f"its steps are {', '.join(kinds) or 'none'}, "
                "and only YOLOv5KeepRatioResize followed by LetterResize is supported"
            )
        resize, pad = ({k: v for k, v in step.items() if k != "type"} for step in steps)
        return {"resize": resize, "pad": pad, "upright": upright}

    @model_validator(mode="after")
    def _one_size(self) -> Letterbox:
        if self.resize.scale != self.pad.scale:
            raise ValueError("its two resize steps have different sizes")
        return self

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.pad.scale[::-1]


def pipeline_of(config: Mapping[str, Any]) -> Any:
    """The test data set's own pipeline, which upstream's demos use too, or else test_pipeline."""
    holder = config.get("test_dataloader")
    while isinstance(holder, dict) and not holder.get("pipeline"):
        holder = holder.get("dataset")
    return holder["pipeline"] if isinstance(holder, dict) else config.get("test_pipeline")
