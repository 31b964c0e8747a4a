"""Progress of a build, and Ctrl-C.

Python handles a signal only between its own instructions, and TensorRT swallows what its callbacks
raise. So the build gets a thread, and the caller's stays free to show progress and to be stopped.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from graphport.plugin import track

_SECONDS_BETWEEN_LOOKS = 0.1


def _monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.cancelled = False
            #: Steps done and steps in all, of the open phases from the outermost in.
            self.phases: dict[str, tuple[int, int]] = {}

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.phases[name] = (0, max(steps, 1))

        def step_complete(self, name: str, step: int) -> bool:
            if name in self.phases:
                self.phases[name] = (step + 1, self.phases[name][1])
            return not self.cancelled

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

        def percent(self) -> float:
            share = 0.0
            for done, steps in reversed(list(self.phases.values())):
                share = min((done + share) / steps, 1)
            return 100 * share

    return Monitor()


def watched(trt: Any, config: Any, build: Callable[[], Any]) -> Any:
    """What ``build`` returns. An interrupt cancels it, where the release has a way to."""
    monitor = _monitor(trt) if hasattr(trt, "IProgressMonitor") else None
    if monitor:
        config.progress_monitor = monitor
    result: Future[Any] = Future()

    def work() -> None:
        try:
            result.set_result(build())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=work, name="tensorrt-build", daemon=True)
    try:
        thread.start()
        for reached in track(range(100)) if monitor else [100]:
            while not (result.done() or (monitor and monitor.percent() > reached + 1)):
                wait([result], _SECONDS_BETWEEN_LOOKS)
    except BaseException:
        if monitor and thread.is_alive():
            monitor.cancelled = True
            thread.join()
        raise
    return result.result()
