"""Validating a part of a config, for loaders that build the network themselves."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from graphport.plugin import RequestError

_Model = TypeVar("_Model", bound=BaseModel)


class ConfigSection(BaseModel):
    """A dict of a config as typed fields. A key that is not declared is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    #: Keys that change no result.
    ignored: ClassVar[tuple[str, ...]] = ()
    #: Starts of the keys that only training reads.
    training_prefixes: ClassVar[tuple[str, ...]] = ("init_cfg", "pretrained", "_delete_")
    #: Keys that would change the network, each with the one value that is supported.
    fixed: ClassVar[Mapping[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_unread_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key, only in cls.fixed.items():
            value = values.get(key, only)
            if (tuple(value) if isinstance(value, list) else value) != only:
                raise ValueError(f"{key}={value!r} is not supported, only {only!r}")
        return {
            key: value
            for key, value in values.items()
            if key not in (*cls.ignored, *cls.fixed)
            and not str(key).startswith(cls.training_prefixes)
        }


def read_section(kind: type[_Model], values: Any, origin: str, key: str) -> _Model:
    """Validate a part of a config, or raise a ``RequestError`` that names the wrong key.

    Args:
        kind: The pydantic model of that part.
        values: What the config has there.
        origin: What messages call the config.
        key: What messages call the part, such as ``model``.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        unknown = first["type"] == "extra_forbidden"
        keys = [str(part) for part in first["loc"]]
        # pydantic also lists the class that it chose from a union.
        keys = [each for each in keys if each == each.lower() or (unknown and each == keys[-1])]
        place = ".".join([key, *keys])
        reason = "this key is not known" if unknown else first["msg"]
        if first["type"] == "literal_error":
            reason += f", not {first['input']!r}"
        raise RequestError(
            f"{origin}, {place}: {reason.removeprefix('Value error, ')}.",
            "Correct the config. The loader cannot faithfully build what it does not know.",
        ) from error
