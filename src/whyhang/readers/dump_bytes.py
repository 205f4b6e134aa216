"""The bytes of a Flight Recorder dump, a pickle or JSON, as plain data. Nothing in them is run."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any, NoReturn

import msgspec

from whyhang.model import InputError

Dump = dict[str, Any]

_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class DamagedDump(InputError):
    """Empty, cut short or garbled, as when a rank is killed while it writes. The other ranks' dumps still count."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(ascii(f"{module[:60]}.{name[:60]}"))


def load_dump(data: bytes, name: str) -> Dump:
    """Runs no code, but a crafted pickle can still use up memory or time: `read_dumps` guards against that."""
    if not data:
        raise DamagedDump(f"{name} is empty.")
    try:
        is_json = data[:64].lstrip().startswith(b"{")
        # The unpickler reads ahead only from a stream that it can peek into.
        dump = msgspec.json.decode(data) if is_json else _PlainUnpickler(io.BufferedReader(io.BytesIO(data))).load()
    except InputError as error:
        raise InputError(
            f"Refused {name}: the pickle names {error}, which could run code, and no Flight Recorder dump does."
        ) from None
    except (pickle.UnpicklingError, msgspec.DecodeError, EOFError, MemoryError, *_MALFORMED):
        raise DamagedDump(f"{name} is cut short or damaged.") from None
    if not isinstance(dump, dict) or not dump.keys() & {"entries", "pg_config", "pg_status"}:
        raise DamagedDump(f"{name} is not a Flight Recorder dump.")
    return dump


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, *_MALFORMED):
        raise DamagedDump("The dump's entries are not as torch's Flight Recorder writes them.") from None
