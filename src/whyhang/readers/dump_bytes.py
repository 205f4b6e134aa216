"""The bytes of a Flight Recorder dump, a pickle or JSON, as plain data. Nothing in them is run."""

import contextlib
import io
import logging
import pickle
from collections.abc import Iterator
from typing import Any, NoReturn

import msgspec

from whyhang.model import InputError

logger = logging.getLogger(__name__)

Dump = dict[str, Any]

_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
"""What Python raises when data of the wrong shape is read as a dump."""
_KEYS_OF_A_DUMP = frozenset({"entries", "pg_config", "pg_status"})
_JSON_OPENS_WITHIN_BYTES = 64
_MAX_QUOTED_NAME = 60
"""How many characters of a name in a hostile pickle are repeated in the refusal."""


class DamagedDump(InputError):
    """A dump that is empty, cut short or garbled, as when a rank is killed while it writes.

    The other ranks' dumps still count.
    """


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that refuses every global, since only a global can run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(ascii(f"{module[:_MAX_QUOTED_NAME]}.{name[:_MAX_QUOTED_NAME]}"))


def load_dump(data: bytes, name: str) -> Dump:
    """Return the dump in `data`, which messages call `name`.

    This runs no code, but a crafted pickle can still use up memory or time: `read_dumps` guards against that.
    """
    if not data:
        raise DamagedDump(f"{name} is empty.")
    try:
        dump = _decode(data)
    except InputError as error:
        raise InputError(
            f"Refused {name}: the pickle names {error}, which could run code, and no Flight Recorder dump does."
        ) from None
    except (pickle.UnpicklingError, msgspec.DecodeError, EOFError, MemoryError, *_MALFORMED):
        logger.debug("Cannot decode %s", name, exc_info=True)
        raise DamagedDump(f"{name} is cut short or damaged.") from None
    if not isinstance(dump, dict) or not dump.keys() & _KEYS_OF_A_DUMP:
        raise DamagedDump(f"{name} is not a Flight Recorder dump.")
    return dump


def _decode(data: bytes) -> object:
    if data[:_JSON_OPENS_WITHIN_BYTES].lstrip().startswith(b"{"):
        return msgspec.json.decode(data)
    # The unpickler reads ahead only from a stream that it can peek into.
    return _PlainUnpickler(io.BufferedReader(io.BytesIO(data))).load()


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Turn any error that comes from the shape of a dump's data into DamagedDump."""
    try:
        yield
    except (msgspec.DecodeError, *_MALFORMED):
        logger.debug("A dump's entries are malformed", exc_info=True)
        raise DamagedDump("The dump's entries are not as torch's Flight Recorder writes them.") from None
