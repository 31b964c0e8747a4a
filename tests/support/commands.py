"""Every command's arguments and flags, as the parsers themselves have them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest import mock

from graphport._cli import app
from graphport.plugin import Command, ScriptParser, load_plugins


@dataclass(frozen=True)
class Parameter:
    #: The flag's spellings. An argument has none.
    flags: tuple[str, ...]
    value: str
    help: str
    required: bool
    topic: str = ""


class _CaughtError(BaseException):
    pass


@cache
def commands():
    """By name, each with its summary and parameters. A conversion's name is empty."""
    registry = load_plugins()
    found = {"": app.CONVERT} | {each.name: each for each in registry.all(Command)}
    declared = {name: _of_typer(registry, each) for name, each in found.items() if each.main}
    return declared | {name: _of_argparse(each) for name, each in found.items() if each.run}


def _catch(target, name, call):
    """The first argument that ``call`` gives this function, which is not run."""
    stopping = mock.patch.object(target, name, autospec=True, side_effect=_CaughtError)
    with stopping as caught, suppress(_CaughtError):
        call()
    return caught.call_args.args[0]


def _of_typer(registry, record):
    command = app.parser_of(registry, record)
    parameters = []
    for each in command.params:
        flags = tuple(word for word in (*each.opts, *each.secondary_opts) if word[0] == "-")
        value = (each.metavar or "").strip() if flags else each.name.upper()
        value += "..." * (each.multiple or each.nargs < 0)
        topic = each.rich_help_panel or ""
        text = each.help or ""
        parameters.append(Parameter(flags, value, text, each.required, topic))
    return command.help, parameters


def _of_argparse(command):
    shell = SimpleNamespace(program="convert")
    parser = _catch(ScriptParser, "parse_args", lambda: command.run([], shell))
    parameters = []
    groups = {each: group.title for group in parser._action_groups for each in group._group_actions}
    for each in parser._actions[1:]:
        value = "" if each.nargs == 0 else each.metavar or each.dest.upper()
        value = value if isinstance(value, str) else " ".join(value)
        text = (each.help or groups[each]) % vars(each)
        if each.choices:
            text += f"; one of {', '.join(map(str, each.choices))}"
        value += "..." * (each.nargs in ("+", "*"))
        parameters.append(Parameter(tuple(each.option_strings), value, text.strip(), each.required))
    return command.summary, parameters
