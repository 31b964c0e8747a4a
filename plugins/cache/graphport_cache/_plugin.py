"""Declares the cache and its command."""

from __future__ import annotations

from collections.abc import Iterator

from graphport.plugin import Cache, Command, Options, deferred, hookimpl, option

GRAPHPORT_API = 1


class CacheOptions(Options):
    topic = "general"

    cache: bool = option(True, "Use and keep the results of earlier conversions.")


class ClearOptions(Options):
    commands = ("cache",)

    clear: bool = option(False, "Remove them all.")


@hookimpl
def graphport_caches() -> Iterator[Cache]:
    yield Cache(
        name="disk",
        summary="zip files in the user's cache folder",
        options=(CacheOptions,),
        open=deferred("graphport_cache._session:open_session"),
    )


@hookimpl
def graphport_commands() -> Iterator[Command]:
    yield Command(
        name="cache",
        summary="Show or clear the results that are kept between conversions.",
        options=(ClearOptions,),
        main=deferred("graphport_cache._store:main"),
    )
