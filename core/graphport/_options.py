"""Option classes, from which flags, keywords, validation and help are made."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, get_origin

import pydantic

from graphport._support.files import read_text
from graphport._support.messages import RequestError


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ``~`` for the home folder. ``Path.expanduser`` would refuse a file named "~old"."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


class Options(pydantic.BaseModel):
    """Base of option classes. Each field is a flag and a keyword, and has one owning class."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    #: The commands that offer the fields, among them convert and load (the Python function).
    #: A command may also take those of another: see ``Command.inherits``.
    commands: ClassVar[tuple[str, ...]] = ("convert",)
    #: Whether these are the options that ``Adapter.user_inputs`` reads.
    names_inputs: ClassVar[bool] = False
    #: Whether they are keywords alone, and neither flags nor keys of a recipe.
    python_only: ClassVar[bool] = False
    #: The fields that can make code run. A recipe sets them only with ``--trust-recipe``.
    run_code: ClassVar[tuple[str, ...]] = ()
    #: ``--help TOPIC`` lists the flags. The default is the name of the plugin's package.
    topic: ClassVar[str] = ""
    #: The fields that a plain ``--help`` shows, and command lines for it, without the program.
    everyday: ClassVar[tuple[str, ...]] = ()
    examples: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _one_value_for_a_list(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: [value] if cls.repeats(name) and isinstance(value, str | Path) else value
            for name, value in values.items()
        }

    @pydantic.field_validator("*")
    @classmethod
    def _home_folder(cls, value: Any) -> Any:
        """A shell does this for flags, and nothing does it for recipes and keywords."""
        if type(value) is tuple:
            return tuple(map(cls._home_folder, value))
        return user_path(value) if isinstance(value, Path) else value

    @classmethod
    def repeats(cls, name: str) -> bool:
        """Whether the flag may be given several times: its field is a tuple."""
        return name in cls.model_fields and get_origin(cls.model_fields[name].annotation) is tuple

    def paths(self) -> Iterator[tuple[str, Path]]:
        """Each path that was given, with its option's name. A text may name a file too."""
        for name in self.model_fields_set:
            value = getattr(self, name)
            if isinstance(value, str) and "." in value and os.path.isfile(value):  # noqa: PTH113
                value = Path(value)
            values = value if isinstance(value, tuple) else [value]
            yield from ((name, each) for each in values if isinstance(each, Path))


OptionsT = TypeVar("OptionsT", bound=Options)


def option(default: Any, help: str, *, metavar: str | None = None, **limits: Any) -> Any:
    """Declare a field of an option class.

    Args:
        default: The value if none is given.
        help: One or two sentences for ``--help``.
        metavar: What the help calls the value.
        limits: pydantic's constraints, such as ``ge=0``.
    """
    return pydantic.Field(
        default, description=help, json_schema_extra={"metavar": metavar}, **limits
    )


def flag(name: str, value: object = None) -> str:
    """An option's ``name`` as it is typed on the command line to set ``value``."""
    return ("--no-" if value is False else "--") + name.replace("_", "-")


@dataclass(frozen=True)
class Extent:
    """The lengths that an axis may have: one, a range, or any from ``low`` up."""

    low: int
    high: int | None

    @classmethod
    def parse(cls, value: object) -> Extent:
        """Read ``4``, ``1..8`` or ``dynamic``."""
        if isinstance(value, Extent):
            return value
        text = str(value).strip().lower()
        if text == "dynamic":
            return cls(1, None)
        match = re.fullmatch(r"([0-9]{1,9})(?:\s*\.\.\s*([0-9]{1,9}))?", text)
        if not match or int(match[1]) < 1:
            raise ValueError("give a number from 1 up, a range such as 1..8, or 'dynamic'")
        low, high = int(match[1]), int(match[2] or match[1])
        if high < low:
            raise ValueError("a range starts with its lower end")
        return cls(low, high)

    @property
    def fixed(self) -> bool:
        return self.low == self.high

    def clamp(self, length: int) -> int:
        """The allowed length nearest to ``length``."""
        return max(self.low, length if self.high is None else min(length, self.high))

    def covers(self, other: Extent) -> bool:
        if self.high is None:
            return other.low >= self.low
        return other.high is not None and self.low <= other.low and other.high <= self.high

    def __str__(self) -> str:
        if self.high is None:
            return "dynamic"
        return str(self.low) if self.fixed else f"{self.low}..{self.high}"


_AS_TEXT = pydantic.PlainSerializer(lambda value: str(value), return_type=str)
ExtentText = Annotated[Extent, pydantic.PlainValidator(Extent.parse), _AS_TEXT]


class ConvertOptions(Options):
    """The core's own options for a conversion."""

    everyday = ("backend", "precision", "batch")

    backend: tuple[str, ...] = option(
        (), "Runtime to convert for; repeat for several.", metavar="NAME"
    )
    precision: str = option("fp32", "Number format, such as fp16, bf16 or int8.", metavar="NAME")
    batch: ExtentText | None = option(
        None, "Batch size: 1, 1..8 or dynamic. Default: 1, or an ONNX source's own.", metavar="N"
    )
    opset: int | None = option(
        None,
        "ONNX operator set, from 11 up. Default: 17, or what the source has or needs.",
        metavar="N",
        ge=11,
    )
    exporter: str | None = option(None, "Exporter to use instead of the default.", metavar="NAME")
    skip_pass: tuple[str, ...] = option(
        (), "Graph pass to leave out; repeat for several.", metavar="NAME"
    )
    prepare_only: bool = option(
        False, "Write all that the backend's compiler needs, to compile on another machine."
    )
    verify: bool = option(True, "Check the result against the source.")
    replace: bool = option(
        False, "Replace files in the output that were edited, or that graphport did not write."
    )


class SourceOptions(Options):
    """The core's own options for loading a source."""

    commands = ("convert", "source")
    everyday = ("labels",)

    loader: str | None = option(
        None, "Loader to use. Default: the one that recognizes the source.", metavar="NAME"
    )
    labels: Path | tuple[str, ...] | None = option(
        None, "Names for the classes: a text file with one on each line.", metavar="FILE"
    )
    accept_assumptions: bool = option(
        False, "Accept the guesses for settings that the source does not state."
    )

    def class_names(self) -> tuple[str, ...]:
        """What ``labels`` gives, if anything."""
        if not isinstance(self.labels, Path):
            return self.labels or ()
        return tuple(filter(None, map(str.strip, read_text(self.labels).split("\n"))))


class RuntimeOptions(Options):
    """The core's own options for running a bundle."""

    commands = ("load", "bundle")
    everyday = ("backend", "threads")

    backend: str | None = option(
        None,
        "The bundle's backend to use. Default: the first; all for verify and bench.",
        metavar="NAME",
    )
    threads: int | None = option(None, "Number of CPU threads.", metavar="N", ge=1)


@dataclass(frozen=True)
class Request:
    """The options of one command."""

    #: What the user gave, by option name.
    given: Mapping[str, Any] = field(default_factory=dict)
    #: What a bundle recorded, which holds where the user gave nothing.
    inherited: Mapping[str, Any] = field(default_factory=dict)

    def read(self, options: type[OptionsT]) -> OptionsT:
        """The validated values of one option class."""
        values = {**self.inherited, **self.given}
        try:
            return options(**{key: values[key] for key in options.model_fields if key in values})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if not first["loc"]:
                raise RequestError(reason, "See --help for the options.") from error
            name = str(first["loc"][0])
            raise RequestError(
                f"{flag(name)} cannot be {str(first['input'])!r}: {reason}.",
                f"{flag(name)}: {options.model_fields[name].description}",
            ) from error

    @property
    def threads(self) -> int | None:
        """How many CPU threads a runner should use; None leaves it to the runtime."""
        return RuntimeOptions(threads={**self.inherited, **self.given}.get("threads")).threads
