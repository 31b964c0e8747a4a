"""The flags that choose a config and adjust it, and checking it against a checkpoint's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from graphport.plugin import Options, RequestError, note, option
from graphport_mmconfig._classes import with_registered_names
from graphport_mmconfig._overrides import apply_override
from graphport_mmconfig._reader import MissingBase, parse_config, read_config


class ConfigOptions(Options):
    """Options of every loader that reads an OpenMMLab config."""

    topic, everyday = "config", ("config",)
    run_code = ("trust_config",)

    config: Path | None = option(
        None, "OpenMMLab config, .py or .json. Default: the one in the checkpoint.", metavar="FILE"
    )
    trust_config: bool = option(
        False, "Execute a config that cannot be read as data, and let it read the environment."
    )
    cfg_options: tuple[str, ...] = option(
        (),
        "Change a config value, such as model.test_cfg.score_thr=0.1; repeat for several.",
        metavar="KEY=VALUE",
    )
    ignore_embedded_config: bool = option(
        False, "Use --config and --cfg-options even where the checkpoint's own config differs."
    )


def select_config(
    options: ConfigOptions,
    embedded: str | None,
    *,
    name: str,
    missing_base: MissingBase | None = None,
) -> dict[str, Any] | None:
    """Read ``--config``, or else the checkpoint's config, and apply ``--cfg-options``.

    The result is None if there is neither config.

    Args:
        options: The request's flags.
        embedded: The text of the checkpoint's config, if it has one.
        name: What messages call that text.
        missing_base: As for ``read_config``.
    """
    if options.config is not None:
        config = read_config(options.config, trust=options.trust_config, missing_base=missing_base)
    elif embedded is not None:
        config = parse_config(embedded, name=name, trust=options.trust_config)
    elif options.cfg_options:
        raise RequestError(
            "There is no config for --cfg-options to change.", "Give one with --config FILE."
        )
    else:
        return None
    for override in options.cfg_options:
        apply_override(config, override)
    return with_registered_names(config)


Settings = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_SHOWN = 8
# 123.68 and 123.675 are one mean.
_SAME = 1e-3


def require_agreement(
    options: ConfigOptions, config: Mapping[str, Any], embedded: str | None, settings: Settings
) -> Mapping[str, Any] | None:
    """Refuse a config that contradicts the one that a checkpoint was trained with.

    Both sides of verification would be built from the wrong one, and agree. Returns the
    checkpoint's config, or None if there is none to go by.

    Args:
        options: The request's flags.
        config: The config that ``select_config`` gave.
        embedded: The text of the checkpoint's config, if it has one.
        settings: Picks from a config the values that trained weights depend on, by dotted keys.
    """
    if embedded is None or options.ignore_embedded_config:
        return None
    if options.config is None and not options.cfg_options:
        return config
    try:
        own = with_registered_names(parse_config(embedded, name="the checkpoint's config"))
        trained = settings(own)
    except RequestError as error:
        note(f"The given config is not compared with the checkpoint's own. {error.cause}")
        return None
    given = settings(config)
    if differing := [
        key for key in given if key in trained and not _same(given[key], trained[key])
    ]:
        rows = [f"\n  {k}: {given[k]} given, {trained[k]} in the checkpoint" for k in differing]
        rows[_SHOWN:] = [f"\n  and {len(rows) - _SHOWN} more"] * (len(rows) > _SHOWN)
        raise RequestError(
            f"The config contradicts the one that the checkpoint was trained with:{''.join(rows)}",
            "Give a config with the checkpoint's values, or none. If the checkpoint's own is "
            "wrong, add --ignore-embedded-config.",
        )
    return own


def flattened(value: Any, key: str = "") -> dict[str, Any]:
    """Flatten nested dicts, and lists of them, into one dict with dotted keys.

    Args:
        value: A config, or a part of one.
        key: The start of every key.
    """
    if isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {key: value}
    parts = (flattened(each, f"{key}.{name}" if key else name) for name, each in value.items())
    return {name: each for part in parts for name, each in part.items()}


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=_SAME)
    return bool(first == second)
