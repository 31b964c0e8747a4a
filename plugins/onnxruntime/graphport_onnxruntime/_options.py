from pydantic import field_validator

from graphport.plugin import Options, option


class ProviderOptions(Options):
    commands = ("convert", "load", "run", "verify", "eval")
    run_code = ("provider_option",)  # some name a library to load

    provider: str | None = option(
        None,
        "ONNX Runtime's execution provider, such as cpu or cuda. Default: the bundle's, else cpu.",
        metavar="NAME",
    )
    provider_option: tuple[str, ...] = option(
        (),
        "A setting of that provider, such as device_id=1; repeat for several.",
        metavar="KEY=VALUE",
    )

    @field_validator("provider_option")
    @classmethod
    def _pairs(cls, settings: tuple[str, ...]) -> tuple[str, ...]:
        if not all("=" in setting[1:] for setting in settings):
            raise ValueError("write it as KEY=VALUE")
        return settings
