"""Child processes, which may crash or hang, and must not outlive us."""

from __future__ import annotations

import json
import logging
import os
import pickle
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any, TypeVar

from graphport._support.atomic import scratch_folder
from graphport._support.files import depends_on
from graphport._support.messages import GraphportError, UnavailableError, collect_notes, explain

T = TypeVar("T")
#: Tells a process of the plugins whose import has ended an earlier one, and how: JSON, by name.
CRASHED_PLUGINS = "_GRAPHPORT_CRASHED_PLUGINS"
# Its input closes when we are done, or dead. It then ends the child, even inside native code.
_WATCHER = "import os, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), 9)"
# Answers leave by the first standard output. What libraries print goes to the log.
_SERVE = """import json, os, runpy, sys
sys.path[:] = filter(None, sys.path)
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
functions = runpy.run_path(sys.argv[1])
for name, arguments in map(json.loads, sys.stdin):
    print(json.dumps(functions[name](**arguments)), file=answers, flush=True)"""


@contextmanager
def spawn(command: Sequence[str], own_group: bool = False, **popen: Any) -> Iterator[Popen[bytes]]:
    """Start a process that ends with this block, or with us. So does its ``own_group``."""
    own_group = own_group and sys.platform != "win32"
    with ExitStack() as stack:
        child = stack.enter_context(Popen(command, start_new_session=own_group, **popen))
        stack.callback(child.kill)
        watch = [sys.executable, "-ISc", _WATCHER, str(-child.pid if own_group else child.pid)]
        watcher = Popen(watch, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        stack.enter_context(watcher)
        if not own_group:  # once the child has ended, its number may be another's
            stack.callback(watcher.kill)
        yield child


def run_program(command: Sequence[str], folder: Path, log: IO[bytes]) -> int:
    """Run ``command`` in ``folder``, with its output in ``log``, and return its exit status.

    It ends when this process does, however that ends. Outside Windows, so does all that it starts.
    """
    with spawn(command, own_group=True, cwd=folder, stdin=DEVNULL, stdout=log, stderr=log) as child:
        return child.wait()


def run_in_python(python: str | Path, script: Path, function: str, **arguments: Any) -> Any:
    """Call a function in another environment, such as that of a converter whose pins clash.

    Args:
        python: That environment's interpreter. It needs no graphport, and nothing is installed.
        script: The file that defines the function.
        function: Its name. It returns JSON data, which is returned here.
        arguments: Its keywords, as JSON data. Paths become absolute, as texts.
    """
    with serve_in_python(python, script) as call:
        return call(function, **arguments)


@contextmanager
def serve_in_python(python: str | Path, script: Path) -> Iterator[Callable[..., Any]]:
    """As ``run_in_python``, for many calls to one ``python`` process, which runs ``script``.

    Gives ``call(function, **arguments)``. Files that the process writes in its current folder are
    deleted with it.
    """
    if not (found := shutil.which(python)):
        raise UnavailableError(f"There is no Python at {python}.", "Check the path.")
    depends_on(None)  # no fingerprint shows what is installed there
    command = [str(Path(found).absolute()), "-c", _SERVE, str(script.absolute())]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with (
        scratch_folder() as folder,
        (folder / "log").open("wb") as log,
        spawn(command, True, cwd=folder, env=env, stdin=PIPE, stdout=PIPE, stderr=log) as child,
    ):

        def call(function: str, /, **arguments: Any) -> Any:
            assert child.stdin and child.stdout  # noqa: PT018
            line = json.dumps([function, arguments], default=lambda path: str(path.absolute()))
            with suppress(BrokenPipeError):
                child.stdin.write(line.encode() + b"\n")
                child.stdin.flush()
            if answer := child.stdout.readline():
                return json.loads(answer)
            raise _ended(child.wait(), folder / "log")

        yield call


def run_isolated(call: Callable[[], T], seconds: float | None = None) -> tuple[T, list[str]]:
    """Make a picklable ``call`` in a process of its own, and return its result and its notes.

    What it raises is raised here. After ``seconds``, ``subprocess.TimeoutExpired`` is.
    """
    with scratch_folder() as folder:
        (folder / "call").write_bytes(pickle.dumps(sys.path) + pickle.dumps(call))
        answer, log = folder / "answer", folder / "log"
        command = [*python_command(__name__), str(folder / "call"), str(answer)]
        with (
            log.open("wb") as sink,
            spawn(command, own_group=True, stdin=DEVNULL, stdout=sink, stderr=sink) as child,
        ):
            status = child.wait(seconds)
        if status or not answer.exists():
            raise _ended(status, log)
        outcome, notes = pickle.loads(answer.read_bytes())
    if isinstance(outcome, GraphportError):
        raise outcome
    return outcome, notes


def _ended(status: int, log: Path) -> GraphportError:
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return GraphportError(
        f"Its process ended abruptly ({ending(status)}). {last[:200]}".strip(),
        "A library is missing or has crashed, or memory ran out.",
    )


def main() -> None:
    """The child's side of ``run_isolated``."""
    logging.getLogger("graphport").disabled = True  # the notes go back with the answer
    task, answer = map(Path, sys.argv[1:])
    with task.open("rb") as file, collect_notes() as notes:
        sys.path[:] = pickle.load(file)
        try:
            outcome = pickle.load(file)()
        except Exception as error:
            outcome = explain(error)
    answer.write_bytes(pickle.dumps((outcome, notes)))
    os._exit(0)  # unloading large libraries takes long


def python_command(module: str) -> list[str]:
    """Runs the module's ``main``, with the current folder off the path: it is the user's."""
    start = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()"
    return [sys.executable, "-c", start]


def ending(code: int) -> str:
    """A signal's name, or the exit status."""
    with suppress(ValueError):
        if code < 0:
            return signal.Signals(-code).name
    return f"exit status {code}"
