"""What goes wrong during a call, for `warm.start` to run in a process of its own."""

import errno
import os
import resource
import signal
import sys
from pathlib import Path

import graphport

KILLED, STOPPED = -signal.SIGKILL, 9


def at_step(step, events, how, source, output):
    """Convert, and have the mishap just before the so-manyth of these events of the file system."""
    left = [step]

    def watch(event, arguments):
        if event in events and ".graphport-" in str(arguments) and ".tmp." not in str(arguments):
            left[0] -= 1
            if left[0] == 0:
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise KeyboardInterrupt if how == "ctrl-c" else OSError(errno.ENOSPC, "No space")

    sys.addaudithook(watch)
    try:
        graphport.convert(source, output, opset=14)
    except (KeyboardInterrupt, graphport.GraphportError):
        os._exit(STOPPED)


def with_files_up_to(size, source, output):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    try:
        graphport.convert(source, output, opset=14)
    except graphport.GraphportError as error:
        said = "File too large" in error.cause or "No usable temporary directory" in error.cause
        os._exit(STOPPED if said else 1)


def convert_often(source, output, opset):
    for _ in range(3):
        graphport.convert(source, output, opset=opset)


def under_caps(call, answer):
    """With 1.5 GB more than the libraries have taken, and 30 seconds of the CPU."""
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + 1_500_000_000,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    try:
        call()
    except graphport.RequestError as error:
        answer.write_text(error.cause, encoding="utf-8")


def writing_only_in(folder, call):
    """As if all else below the folder's parent were read-only, which holds for root too."""

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event == "os.mkdir") and not isinstance(arguments[0], int):
            path = Path(os.fsdecode(arguments[0])).absolute()
            if path.is_relative_to(folder.parent) and not path.is_relative_to(folder):
                os._exit(STOPPED)

    sys.addaudithook(watch)
    call()


def predict(bundle, item):
    graphport.load(bundle)(item)
