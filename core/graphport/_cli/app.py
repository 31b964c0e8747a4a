"""Which command a command line means, and its arguments, with flags made from option classes."""

import inspect
from collections.abc import Sequence
from contextlib import redirect_stdout
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, Literal, TextIO, get_args, get_origin

import typer
from rich.markup import escape

from graphport._api.commands import Argument, Command, HelpShown
from graphport._api.registry import Registry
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
)
# These are taken out before parsing, and stand here for the help alone.
_SHARED = {"json": "Print the report as one JSON value.", "debug": "Show a traceback on errors."}


def dispatch(arguments: Sequence[str], terminal: Terminal) -> int:
    """Run one command line, and return its exit status."""
    if list(arguments) == ["--version"]:
        terminal.print(f"graphport {__version__}")
        return 0
    with stage("plugins"):
        registry = terminal.registry = load_plugins()
    command, rest = _choose_command(registry, arguments or ["--help"])
    program = terminal.program + f" {command.name}" * (command is not CONVERT)
    try:
        if command.main:
            values = _parse(parser_of(registry, command), program, rest, terminal.stream)
            return command.main(terminal, registry, **values) or 0
        if command.run:
            command.run(rest, terminal)
    except HelpShown:
        if command is CONVERT:
            terminal.table("Commands", [(c.name, c.summary) for c in registry.all(Command)])
    return 0 if arguments else RequestError.exit_status


def _choose_command(registry: Registry, words: Sequence[str]) -> tuple[Command, Sequence[str]]:
    first, names = words[0], [command.name for command in registry.all(Command)]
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
        panel = _panel(options, registry.reader(options))
        for name in () if options.python_only else options.model_fields:
            declared.setdefault(name, _flag(options, name, panel))
    for name, text in _SHARED.items():
        declared[name] = bool | None, typer.Option(None, f"--{name}", metavar=" ", help=text)

    def given(**values: Any) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value not in (None, [])}

    # typer reads a function's signature, and has no other public way to declare parameters.
    given.__annotations__ = {name: kind for name, (kind, _) in declared.items()}
    named = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = [named(name, annotation=kind, default=d) for name, (kind, d) in declared.items()]
    given.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False, rich_markup_mode="rich")
    settings = {"help_option_names": ["-h", "--help"]}
    app.command(help=escape(command.summary), context_settings=settings)(given)
    return typer.main.get_command(app)


def _parse(parser: Any, program: str, words: Sequence[str], stream: TextIO) -> Any:
    try:
        with redirect_stdout(stream):
            values = parser.main(list(words), program, standalone_mode=False)
    except SystemExit as error:  # what typer and rich do when the help's reader has left
        raise BrokenPipeError from error
    except typer.TyperException as error:
        raise RequestError(error.format_message(), f"See `{program} --help`.") from error
    finally:
        stream.flush()
    if not isinstance(values, dict):
        raise HelpShown
    return values


def _argument(argument: Argument) -> tuple[Any, Any]:
    declare: Any = typer.Option if argument.flags else typer.Argument
    common = {"help": escape(argument.help), "metavar": argument.metavar, "show_default": False}
    declared = declare(... if argument.required else None, *argument.flags, **common)
    return list[str] | None if argument.many else str | None, declared


def _panel(options: type[Options], reader: str) -> str:
    """Named after the package that declares the class, which need not be the one reading it."""
    if (package := options.__module__.partition(".")[0]) == "graphport":
        return "Options"
    return f"From {package.replace('_', '-') if package.startswith('graphport_') else reader}"


def _flag(options: type[Options], name: str, panel: str) -> tuple[Any, Any]:
    field = options.model_fields[name]
    text, option = field.description or "", partial(typer.Option, None, rich_help_panel=panel)
    if field.annotation in (bool, bool | None):
        plain = field.annotation is bool and not field.default
        names = flag(name) if plain else f"{flag(name)}/{flag(name, False)}"
        return bool | None, option(names, help=escape(text), metavar=" ", show_default=False)
    members = (field.annotation, *get_args(field.annotation))
    choices = [str(choice) for m in members if get_origin(m) is Literal for choice in get_args(m)]
    if choices:
        text += f" One of: {', '.join(choices)}."
    if field.default not in (None, ()):
        text += f" Default: {field.default}."
    extra = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
    metavar = str(extra.get("metavar") or ("NAME" if choices else "VALUE"))
    kind = list[str] | None if options.repeats(name) else str | None
    return kind, option(flag(name), help=escape(text), metavar=metavar, show_default=False)
