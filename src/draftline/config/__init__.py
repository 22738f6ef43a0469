"""The config: its schema, and reading it from YAML and overrides."""

from draftline.config.load import load_config, parse_config
from draftline.config.schema import Config

__all__ = ["Config", "load_config", "parse_config"]
