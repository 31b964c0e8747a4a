"""Reads OpenMMLab configs as data, without executing them."""

from graphport_mmconfig._classes import with_registered_names
from graphport_mmconfig._options import ConfigOptions, flattened, require_agreement, select_config
from graphport_mmconfig._reader import read_config
from graphport_mmconfig._sections import ConfigSection, read_section

__all__ = [
    "ConfigOptions",
    "ConfigSection",
    "flattened",
    "read_config",
    "read_section",
    "require_agreement",
    "select_config",
    "with_registered_names",
]
