"""What ``--help`` prints: the everyday flags at once, and the others by topic."""

from collections.abc import Sequence
from typing import Any

from graphport._api.commands import Command
from graphport._cli.terminal import Terminal
from graphport._support.messages import RequestError

#: A command with more flags than this shows only its own and the everyday ones.
_MOST_FLAGS = 16


def show_help(
    terminal: Terminal, program: str, command: Command, parameters: Sequence[Any], topic: str | None
) -> None:
    """``parameters`` are the parser's. A flag's panel is its topic."""
    topics = sorted({each.rich_help_panel for each in parameters} - {None})
    if topic in topics or topic == "all":
        for name in topics if topic == "all" else [topic]:
            rows = [_row(each) for each in parameters if each.rich_help_panel == name]
            terminal.table(f"Flags: {name}", rows)
        return
    if topic:
        known = ", ".join([*topics, "all"])
        raise RequestError(f"There is no help on {topic!r}.", f"The topics are: {known}.")

    registry, main = terminal.registry, command.name == "convert"
    classes = registry.options(command.name)
    everyday = {name for each in classes for name in each.everyday}
    everyday |= {name for each in command.options for name in each.model_fields}
    brief = len(parameters) > _MOST_FLAGS
    shown = [p for p in parameters if not (brief and p.rich_help_panel) or p.name in everyday]
    needed = (each for each in command.arguments if each.required or not each.flags)
    words = [" ".join([*a.flags[:1], a.metavar or a.name.upper()]) + "..." * a.many for a in needed]
    terminal.print(f"Usage: {' '.join([program, *words])} [FLAGS]\n{command.summary}\n")
    examples = [*command.examples]
    if main:
        examples += [line for each in classes for line in each.examples]
        examples += [line for each in registry.all(Command) for line in each.examples]
    if examples:
        terminal.table("Examples", [(f"{terminal.program} {line}",) for line in examples])
    terminal.table("Everyday flags" if brief else "Flags", map(_row, shown))
    if brief:
        more = [(f"{program} --help TOPIC", ", ".join([*topics, "all"]))]
        terminal.table("Other flags, by topic", more)
    if main:
        rows = [(each.name, each.summary) for each in registry.all(Command)]
        terminal.table("Commands, each with a --help of its own", rows)


def _row(parameter: Any) -> tuple[str, str]:
    flags = [word for word in (*parameter.opts, *parameter.secondary_opts) if word[0] == "-"]
    if len(parameter.secondary_opts) == 1:
        flags = [f"--[no-]{flags[0][2:]}"]
    value = (parameter.metavar or "") if flags else parameter.name.upper()
    return f"{', '.join(flags)} {value}".strip(), parameter.help
