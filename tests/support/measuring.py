"""Time and memory of a command with all of its processes, for benchmarks. It needs Linux."""

import os
import resource
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass
class Measured:
    status: int
    seconds: float
    #: The peak of the resident bytes of all its processes together.
    memory: int
    stdout: str
    stderr: str


def measure(*command, limit=None, check=True, **popen):
    """Run it on two cores. After ``limit`` seconds it is told to stop."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, ended, peaks = time.perf_counter(), threading.Event(), [0]
        pinned = ["taskset", "-c", cores, *map(str, command)]
        process = psutil.Popen(pinned, stdout=out, stderr=err, stdin=subprocess.DEVNULL, **popen)

        def watch():
            while not ended.wait(0.2):
                with suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    peaks.append(sum(each.memory_info().rss for each in family))
                    if limit and time.perf_counter() - start > limit:
                        process.terminate()

        threading.Thread(target=watch, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        ended.set()
        process.returncode = status = os.waitstatus_to_exitcode(status)
        out.seek(0), err.seek(0)
        # The samples can miss the peak of the largest process, which the kernel has noted. But
        # its note starts from the peak of this process, which forked it.
        if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
            peaks.append(1024 * usage.ru_maxrss)
        memory = max(peaks)
        found = Measured(status, seconds, memory, out.read(), err.read())
    if check and status:
        raise RuntimeError(f"{command} ended with status {status}.\n{found.stderr[-2000:]}")
    return found
