"""`Parts`: the source that a pruning method is given. docs/architecture.md shows how to write one."""

from composer_ext.models.decoder import DecoderModules as Parts

__all__ = ["Parts"]
