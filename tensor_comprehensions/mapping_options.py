"""Where release 0.1.1 kept `Options`."""

from tc.compat.options import MappingOptions as Options

__all__ = ["Options"]
