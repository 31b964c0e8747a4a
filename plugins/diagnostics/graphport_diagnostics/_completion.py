"""Scripts with which a shell completes commands, flags and their values.

They hold all of the words, so that no key press has to start Python.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin

from graphport.plugin import (
    Backend,
    Command,
    Exporter,
    HelpShown,
    Loader,
    Pass,
    Record,
    Reducer,
    Registry,
    RequestError,
    Shell,
    flag,
)

_RECORDS: dict[str, type[Record]] = {
    "backend": Backend,
    "exporter": Exporter,
    "loader": Loader,
    "skip_pass": Pass,
}
_BASH = """\
_graphport() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD-1]}} words=
    if [[ $word == -* ]]; then
        case ${{COMP_WORDS[1]}} in
{flags}
        esac
    elif ((COMP_CWORD == 1)); then
        words='{commands}'
    else
        case $before in
{values}
        esac
    fi
    COMPREPLY=($(compgen -W "$words" -- "$word"))
    if ((COMP_CWORD == 1)); then
        while IFS= read -r file; do COMPREPLY+=("$file"); done < <(compgen -f -- "$word")
    fi
}}
complete -o default -o filenames -F _graphport {programs}"""
_FOR_ZSH = "autoload -Uz bashcompinit && bashcompinit\n"


def main(shell: Shell, registry: Registry, /, name: str) -> None:
    write = {"bash": _bash, "zsh": lambda *each: _FOR_ZSH + _bash(*each), "fish": _fish}.get(name)
    if not write:
        raise RequestError(f"There is no completion for {name!r}.", "Name bash, zsh or fish.")
    flags = {each.name: _words(_flags(registry, each)) for each in registry.all(Command)}
    flags = {name: words for name, words in flags.items() if _words([name])}
    flags["*"] = _words(["--output", *_flags(registry, Command(name="convert", summary=""))])
    # `convert` may be another program, so it gets completion only where it was typed.
    typed = ["convert"] * (PurePath(shell.program).name == shell.program == "convert")
    shell.print(write(flags, _values(registry, [*flags, "convert"]), ["graphport", *typed]))


def _words(words: Any) -> str:
    """Plugins name these, and a name that needs quoting could run in the user's shell."""
    return " ".join(w for w in dict.fromkeys(map(str, words)) if re.fullmatch(r"[\w.-]+", w))


def _flags(registry: Registry, command: Command) -> Iterator[str]:
    yield from ("--help", "--json", "--debug", "--verbose")
    if command.run:  # its parser is its own, and shows only in its help
        printed: list[str] = []
        listener: Any = SimpleNamespace(program="", print=printed.append)
        with suppress(HelpShown):
            command.run(["--help"], listener)
        yield from re.findall(r"(?<![\w-])--\w[\w-]*", "\n".join(printed).partition("\n\n")[0])
        return
    yield from (spelling for each in command.arguments for spelling in each.flags[:1])
    for options in (each for each in registry.options(command.name) if not each.python_only):
        for name, field in options.model_fields.items():
            yield flag(name)
            if field.annotation == bool | None or field.default is True:
                yield flag(name, False)


def _values(registry: Registry, commands: list[str]) -> dict[str, str]:
    values = {name: [each.name for each in registry.all(kind)] for name, kind in _RECORDS.items()}
    values["precision"] = ["fp32", *(each.name for each in registry.all(Reducer))]
    for options in (each for command in commands for each in registry.options(command)):
        for name, field in options.model_fields.items():
            for member in (field.annotation, *get_args(field.annotation)):
                if get_origin(member) is Literal:
                    values.setdefault(name, list(get_args(member)))
    return {flag(name): _words(each) for name, each in values.items() if _words([name])}


def _bash(flags: dict[str, str], values: dict[str, str], programs: list[str]) -> str:
    def cases(table: dict[str, str]) -> str:
        return "\n".join(f"            {key}) words='{words}' ;;" for key, words in table.items())

    names = {"commands": _words(flags), "programs": " ".join(programs)}
    return _BASH.format(flags=cases(flags), values=cases(values), **names)


def _fish(flags: dict[str, str], values: dict[str, str], programs: list[str]) -> str:
    start, commands = "complete " + " ".join(f"-c {each}" for each in programs), _words(flags)
    lines = [f"{start} -n __fish_is_first_arg -a '{commands}'"]
    for command, words in flags.items():
        seen = "__fish_seen_subcommand_from"
        when = f"not {seen} {commands}" if command == "*" else f"{seen} {command}"
        for word in words.split():
            choices = f" -xa '{values[word]}'" if word in values else ""
            lines.append(f"{start} -n '{when}' -l {word.lstrip('-')}{choices}")
    return "\n".join(lines)
