"""Reads OpenMMLab configs as data, without executing them."""

from graphport_mmconfig._options import ConfigOptions, select_config
from graphport_mmconfig._reader import parse_config, read_config

__all__ = ["ConfigOptions", "parse_config", "read_config", "select_config"]
