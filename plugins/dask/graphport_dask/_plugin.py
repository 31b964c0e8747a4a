"""Declares the Dask executor."""

from collections.abc import Iterator

from graphport.plugin import Executor, Library, deferred, hookimpl
from graphport_dask._options import DaskOptions

GRAPHPORT_API = 1


@hookimpl
def graphport_executors() -> Iterator[Executor]:
    yield Executor(
        name="dask",
        summary="the workers of a Dask cluster",
        options=(DaskOptions,),
        run=deferred("graphport_dask._executor:run"),
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(
        name="distributed", summary="it sends jobs to a cluster", distributions=("distributed",)
    )
