"""Child processes, which may crash or hang, and must not outlive us."""

from __future__ import annotations

import json
import logging
import os
import pickle
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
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
_CALL = """import json, runpy, sys
sys.path[:] = filter(None, sys.path)
script, function, arguments, answer = sys.argv[1:]
result = runpy.run_path(script)[function](**json.loads(arguments))
with open(answer, "w") as file: json.dump(result, file)"""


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
        arguments: Its keywords, as JSON data. Paths become texts.
    """
    if not shutil.which(python):
        raise UnavailableError(f"There is no Python at {python}.", "Check the path.")
    depends_on(None)  # no fingerprint shows what is installed there
    with scratch_folder() as folder:
        call = [str(script), function, json.dumps(arguments, default=os.fspath)]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return json.loads(_answer([str(python), "-c", _CALL, *call], folder, None, env))


def run_isolated(call: Callable[[], T], seconds: float | None = None) -> tuple[T, list[str]]:
    """Make a picklable ``call`` in a process of its own, and return its result and its notes.

    What it raises is raised here. After ``seconds``, ``subprocess.TimeoutExpired`` is.
    """
    with scratch_folder() as folder:
        (folder / "call").write_bytes(pickle.dumps(sys.path) + pickle.dumps(call))
        command = [*python_command(__name__), str(folder / "call")]
        outcome, notes = pickle.loads(_answer(command, folder, seconds, os.environ))
    if isinstance(outcome, GraphportError):
        raise outcome
    return outcome, notes


def _answer(
    command: Sequence[str], folder: Path, seconds: float | None, env: Mapping[str, str]
) -> bytes:
    """What the command writes into the file that is its last argument."""
    answer, log = folder / "answer", folder / "log"
    with log.open("wb") as sink:
        streams = {"stdin": DEVNULL, "stdout": sink, "stderr": sink}
        with spawn([*command, str(answer)], own_group=True, env=env, **streams) as child:
            status = child.wait(seconds)
    if status or not answer.exists():
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise GraphportError(
            f"Its process ended abruptly ({ending(status)}). {last[:200]}".strip(),
            "A library is missing or has crashed, or memory ran out.",
        )
    return answer.read_bytes()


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
