"""The flags that this plugin owns."""

from os import PathLike

from pydantic import field_validator

from graphport.plugin import Options, option, user_path


class WeightsOptions(Options):
    weights: str | None = option(
        None,
        "Weights for a torchvision model: a file, or the name of stock ones, such as "
        "IMAGENET1K_V1. Default: torchvision's own default.",
        metavar="FILE",
    )

    @field_validator("weights", mode="before")
    @classmethod
    def _as_text(cls, given: object) -> object:
        return str(user_path(given)) if isinstance(given, str | PathLike) else given
