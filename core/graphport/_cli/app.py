"""Which command a command line means, and its arguments, with flags made from option classes."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

from graphport._api.commands import Argument, Command, HelpShown
from graphport._api.data import Source
from graphport._api.registry import Registry
from graphport._cli.help import show_help
from graphport._cli.terminal import Terminal
from graphport._discovery import load_plugins
from graphport._options import Options, flag
from graphport._pipeline.convert import convert_with
from graphport._support.messages import RequestError, stage
from graphport._version import __version__

_OUTPUT_HELP = "Folder to write. Default: the source's name with -bundle."
CONVERT = Command(
    name="convert",
    summary="Convert a trained model for a runtime, and check the result against the original.",
    main=lambda shell, registry, /, **given: shell.report(convert_with(registry, **given)),
    arguments=(
        Argument("source", "A checkpoint, an ONNX file, a bundle, or a name that a loader knows."),
        Argument("output", _OUTPUT_HELP, ("--output", "-o"), "DIR", required=False),
    ),
    examples=("model.pth -o out", "model.onnx -o out --backend openvino --batch 1"),
)
# The first two are taken out before parsing, and stand here for the help alone.
_SHARED = {
    "json": "Print the report as one JSON value.",
    "debug": "Show a traceback on errors.",
    "verbose": "List every check and every tensor.",
}


def dispatch(arguments: Sequence[str], terminal: Terminal) -> int:
    """Run one command line, and return its exit status."""
    if list(arguments) == ["--version"]:
        terminal.print(f"graphport {__version__}")
        return 0
    with stage("plugins"):
        registry = terminal.registry = load_plugins()
    command, rest = _choose_command(registry, arguments or ["--help"])
    program = terminal.program + f" {command.name}" * (command is not CONVERT)
    if command.run:
        with suppress(HelpShown):
            command.run(rest, terminal)
    elif command.main:
        parser = parser_of(registry, command)
        if (at := next((n for n, w in enumerate(rest) if w in ("-h", "--help")), None)) is None:
            values = _parse(parser, program, rest)
            if not any("verbose" in each.model_fields for each in registry.options(command.name)):
                terminal.verbose = values.pop("verbose", False)
            return command.main(terminal, registry, **values) or 0
        topic = next((word for word in rest[at + 1 : at + 2] if word[:1] != "-"), None)
        show_help(terminal, program, command, parser.params, topic)
    return 0 if arguments else RequestError.exit_status


def _choose_command(registry: Registry, words: Sequence[str]) -> tuple[Command, Sequence[str]]:
    first, names = words[0], [command.name for command in registry.all(Command)]
    if first == "help":
        about = registry.get(Command, words[1]) if words[1:] and words[1] in names else None
        return about or CONVERT, ["--help", *words[1 + bool(about) :]]
    if first in names:
        return registry.get(Command, first), words[1:]
    for command in registry.all(Command):
        if command.suffix and first.lower().endswith(command.suffix):
            return command, words
    near = get_close_matches(first, names, n=1, cutoff=0.7)
    if near and first.isalnum() and not Path(first).exists():
        raise RequestError(f"There is no command or file {first!r}.", f"Did you mean {near[0]}?")
    return CONVERT, words


def parser_of(registry: Registry, command: Command) -> Any:
    """It returns the values that were given. Options stay text: their classes validate them."""
    declared = {each.name: _argument(each) for each in command.arguments}
    for options in registry.options(command.name):
        topic = _topic(options, registry.reader(options))
        for name in () if options.python_only else options.model_fields:
            declared.setdefault(name, _flag(options, name, topic))
    for name, text in _SHARED.items():
        declared.setdefault(name, (bool | None, typer.Option(None, f"--{name}", help=text)))

    def given(**values: Any) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value not in (None, [])}

    # typer reads a function's signature, and has no other public way to declare parameters.
    given.__annotations__ = {name: kind for name, (kind, _) in declared.items()}
    named = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = [named(name, annotation=kind, default=d) for name, (kind, d) in declared.items()]
    given.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False)
    app.command(help=command.summary, add_help_option=False)(given)
    return typer.main.get_command(app)


def _parse(parser: Any, program: str, words: Sequence[str]) -> Any:
    try:
        return parser.main(_spread(parser, words), program, standalone_mode=False)
    except typer.TyperException as error:
        raise RequestError(error.format_message(), f"See `{program} --help`.") from error


def _spread(parser: Any, words: Sequence[str]) -> list[str]:
    """Several pairs may follow a flag that takes KEY=VALUE. Each gets that flag."""
    flags = {each.opts[0] for each in parser.params if each.metavar == "KEY=VALUE"}
    spread: list[str] = []
    for word in words:
        follows = len(spread) > 1 and spread[-2] in flags and re.match(r"\w[\w.]*=", word)
        spread += [spread[-2], word] if follows and not Source(word).path else [word]
    return spread


def _argument(argument: Argument) -> tuple[Any, Any]:
    declare: Any = typer.Option if argument.flags else typer.Argument
    common = {"help": argument.help, "metavar": argument.metavar}
    declared = declare(... if argument.required else None, *argument.flags, **common)
    return list[str] | None if argument.many else str | None, declared


def _topic(options: type[Options], reader: str) -> str:
    """By default the package that declares the class, which need not be the one reading it."""
    package = options.__module__.partition(".")[0].replace("_", "-")
    own = package if package.startswith("graphport") else reader
    return options.topic or ("general" if own == "graphport" else own.removeprefix("graphport-"))


def _flag(options: type[Options], name: str, topic: str) -> tuple[Any, Any]:
    field = options.model_fields[name]
    text, option = field.description or "", partial(typer.Option, None, rich_help_panel=topic)
    if field.annotation in (bool, bool | None):
        plain = field.annotation is bool and not field.default
        names = flag(name) if plain else f"{flag(name)}/{flag(name, False)}"
        return bool | None, option(names, help=text + " Default: on." * (field.default is True))
    members = (field.annotation, *get_args(field.annotation))
    choices = [str(choice) for m in members if get_origin(m) is Literal for choice in get_args(m)]
    if choices:
        text += f" One of: {', '.join(choices)}."
    if field.default not in (None, ()):
        text += f" Default: {field.default}."
    extra = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
    metavar = str(extra.get("metavar") or ("NAME" if choices else "VALUE"))
    kind = list[str] | None if options.repeats(name) else str | None
    return kind, option(flag(name), help=text, metavar=metavar)
