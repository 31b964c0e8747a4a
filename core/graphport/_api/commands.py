"""The records of commands, and the terminal that they write to."""

import argparse
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

from graphport._api.records import Record
from graphport._bundle.bundle import Bundle
from graphport._options import Request
from graphport._support.messages import GraphportError, RequestError

#: A flag that is named in a sentence. One in a quoted command or in pip's is not ours to adapt.
_FLAG = re.compile(r"`[^`]*`|pip .*|(--[a-z][a-z0-9-]*)")


class Shell(Protocol):
    """The terminal, as a plugin's command sees it."""

    #: The name that the user typed.
    program: str
    #: Whether ``--json`` was given, and whether ``--verbose`` was.
    as_json: bool
    verbose: bool

    def json(self, value: Any) -> None:
        """Print the one JSON ``value``. An iterator is printed as a list, while it is read."""

    def print(self, text: str) -> None:
        """Write ``text`` to standard output; with ``--json``, to standard error."""

    def table(self, title: str, rows: Iterable[Sequence[str]], **styles: str) -> None:
        """Print ``rows`` under a ``title``. ``styles`` colour words of the first column."""

    def report(self, bundle: Bundle) -> None:
        """Print the closing summary of ``bundle``, as JSON if that was asked for."""


@dataclass(frozen=True)
class Argument:
    """A command's own argument. Its other flags come from option classes."""

    name: str
    help: str
    #: Its spellings, such as "--output" and "-o". With none, it is positional.
    flags: tuple[str, ...] = ()
    metavar: str | None = None
    required: bool = True
    many: bool = False


@dataclass(frozen=True, kw_only=True)
class Command(Record):
    """A subcommand, with either ``main`` or ``run``. The core takes out --debug and --json."""

    #: Gets the shell, the registry and, as keywords, what was given. It may return an exit status.
    main: Callable[..., int | None] | None = None
    arguments: tuple[Argument, ...] = ()
    #: Command lines without the program, for its own help and for that of the program.
    examples: tuple[str, ...] = ()
    #: It also takes the options of "convert", of "load", of loading a "source", or of choosing the
    #: backend of a "bundle".
    inherits: str | None = None
    #: A first word that ends so, such as ".toml", means this command.
    suffix: str | None = None
    #: The same work for Python programs, as "package.module:function".
    function: str | None = None
    #: For a command that parses its own arguments: gets the words after its name.
    run: Callable[[Sequence[str], Shell], None] | None = None


class HelpShown(Exception):  # noqa: N818
    """The user asked for help, and got it."""


class ScriptParser(argparse.ArgumentParser):
    """argparse with graphport's errors, for the command ``name`` that replaces another's script."""

    def __init__(self, shell: Shell, name: str, description: str) -> None:
        super().__init__(
            prog=f"{shell.program} {name}",
            description=description,
            epilog="Like every command, it also takes --json, --debug and --verbose.",
        )
        self._shell = shell

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        if "--verbose" in args and "--verbose" not in self.format_usage():
            self._shell.verbose, args = True, [word for word in args if word != "--verbose"]
        return super().parse_args(args, namespace)

    def add_verdict_flags(self) -> None:
        """``--accept-assumptions`` and ``--replace``, to pass on to ``graphport.convert``."""
        add = partial(self.add_argument, action="store_true")
        add("--accept-assumptions", help="accept guesses for what the source does not state")
        add("--replace", help="replace other files of the outputs' names, and keep no .bak")

    @contextmanager
    def adapt_advice(self, counterparts: Mapping[str, str]) -> Iterator[None]:
        """Errors advise flags of the main command. ``counterparts`` stand for them in this one.

        Of any other flag that this command lacks, the advice says where it is.
        """
        try:
            yield
        except GraphportError as error:
            advice, mark, line = error.fix.partition(": convert ")  # a whole line stays as it is
            named = dict.fromkeys(filter(None, _FLAG.findall(advice)))
            advice = _FLAG.sub(lambda found: counterparts.get(found[0], found[0]), advice)
            error.fix = advice + mark + line
            known = {*counterparts, *self._option_string_actions, "--json", "--debug", "--verbose"}
            if lacking := ", ".join(each for each in named if each not in known):
                error.fix += (
                    f" Only the main command, `{self._shell.program} SOURCE`, has {lacking}."
                )
            raise

    def print_help(self, file: Any = None) -> NoReturn:
        self._shell.print(self.format_help().rstrip())
        raise HelpShown

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message[0].upper()}{message[1:]}.", f"See `{self.prog} --help`.")


class Job(Protocol):
    """A conversion of a batch. It can be pickled, and needs its files at the same paths."""

    @property
    def name(self) -> str: ...

    @property
    def needs_gpu(self) -> bool: ...

    def __call__(self) -> object:
        """Converts, in a process of its own. A failure is an outcome too, and is not raised."""


@dataclass(frozen=True, kw_only=True)
class Executor(Record):
    #: Gets the jobs, the number to run at a time on this machine, and the request. It gives each
    #: job as it ends, with what calling it returned, or the exception that kept it from returning.
    run: Callable[[Sequence[Job], int, Request], Iterable[tuple[Job, object]]]
