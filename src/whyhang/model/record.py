"""The base of every model type."""

import msgspec


class Record(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Immutable, so it cannot be part of a reference cycle and the garbage collector may skip it."""
