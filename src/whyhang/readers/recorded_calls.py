"""The table of distinct calls in a Flight Recorder dump, in `torch.distributed`'s words."""

import dataclasses
import functools
import math
import operator
import re
from typing import Any, NamedTuple

from whyhang.knowledge.operations import operation_within
from whyhang.model import Call, Frame
from whyhang.model.history import MAX_CALLS
from whyhang.model.text import valid

Entry = dict[str, Any]
"""One operation, as the Flight Recorder wrote it."""

# Bounds on what is kept of a dump, which may have been written by anyone.
MAX_FRAMES = 200
MAX_TEXT = 1000
_MAX_DIMENSIONS = 64
_INT64_LIMIT = 1 << 63
_PEER_SEARCH_CHARACTERS = 40
"""How much of a title's end is searched for a peer, so that a long run of digits costs nothing."""
_MAX_LOOKALIKES = 16
"""How many entries with one key are remembered, so that the time for an entry is bounded."""

_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
"""The types whose names in C++ and in Python differ by more than case."""
_END_OF_A_BATCH = re.compile(r"[A-Z_]+_coalesced")
"""The title that ends a batch from torch 2.8, as in ALLGATHER_coalesced. Those in lower case are whole calls."""
_PEER = re.compile(r"\d+ ?(?:->|<-) ?(\d{1,9})$")


def checked_text(value: object) -> str:
    """Return a dump's value as text that can be saved. Raise TypeError if it is no text."""
    if not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} in place of text")
    return valid(value[:MAX_TEXT])


def checked_number(value: Any) -> int:
    """Return a dump's value as an integer. Torch writes 64 bits, and evidence can be saved with nothing larger."""
    whole = operator.index(value)
    if abs(whole) >= _INT64_LIMIT:
        raise ValueError("a number is out of range")
    return int(whole)


class Title(NamedTuple):
    """An entry's `profiling_name`, such as "nccl:send 0->3"."""

    backend: str
    op: str
    peer: int | None
    """The rank, within the group, of the other side of a send or recv."""


def title_of(entry: Entry) -> Title:
    return _read_title(entry["profiling_name"])


@functools.lru_cache(maxsize=4096)
def _read_title(profiling_name: str) -> Title:
    backend, _, title = checked_text(profiling_name).rpartition(":")
    word = title.partition(" ")[0]
    if _END_OF_A_BATCH.fullmatch(word):
        return Title(backend, "coalesced", None)
    op = operation_within(word) or word.strip("_") or "collective"
    peer = _PEER.search(title[-_PEER_SEARCH_CHARACTERS:])
    return Title(backend, op, int(peer[1]) if peer else None)


def ends_batch(entry: Entry) -> bool:
    """Whether this entry stands for the batch of operations before it."""
    return title_of(entry).op == "coalesced"


@dataclasses.dataclass(slots=True)
class _Seen:
    """What sets an earlier entry apart from its lookalikes, and the index of its call."""

    frames: Any
    input_sizes: Any
    input_dtypes: Any
    output_sizes: Any
    index: int


class CallTable:
    """The distinct calls of one dump. A `History` refers to them by their indexes in `calls`."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._indexes: dict[Call, int] = {}
        self._lookalikes: dict[tuple[Any, ...], list[_Seen]] = {}
        self._frames_by_id: dict[int, Frame] = {}

    @property
    def room(self) -> int:
        """How many more calls can be given an index."""
        return MAX_CALLS - len(self.calls)

    def indexes(self, entries: list[Entry]) -> list[int]:
        """Return each entry's index in `calls`, adding the calls that are new.

        This loop is most of the time that is not parsing. A pickle shares its frames between entries, so comparing
        two lists of them compares pointers, which is several times quicker than building a key from them.
        """
        indexes: list[int] = []
        lookalikes = self._lookalikes
        for entry in entries:
            frames = entry.get("frames", ())
            input_sizes = entry["input_sizes"]
            input_dtypes = entry.get("input_dtypes")
            output_sizes = entry.get("output_sizes")
            first_shape = input_sizes[0] if input_sizes else ()
            key = (entry["profiling_name"], entry.get("thread_name"), len(frames), *first_shape)
            for seen in lookalikes.get(key, ()):
                if (
                    seen.frames == frames
                    and seen.input_sizes == input_sizes
                    and seen.input_dtypes == input_dtypes
                    and seen.output_sizes == output_sizes
                ):
                    indexes.append(seen.index)
                    break
            else:
                seen = _Seen(
                    frames=frames,
                    input_sizes=input_sizes,
                    input_dtypes=input_dtypes,
                    output_sizes=output_sizes,
                    index=self._add(self._read(entry)),
                )
                indexes.append(seen.index)
                similar = lookalikes.setdefault(key, [])
                similar.insert(0, seen)
                del similar[_MAX_LOOKALIKES:]
        return indexes

    def call_of(self, entry: Entry) -> Call:
        """Return an entry's call, and add it to the table if there is room."""
        if not self.room:
            return self._read(entry)
        return self.calls[self.indexes([entry])[0]]

    def _add(self, call: Call) -> int:
        index = self._indexes.setdefault(call, len(self.calls))
        if index == len(self.calls):
            self.calls.append(call)
        return index

    def _read(self, entry: Entry) -> Call:
        op = title_of(entry).op
        side = "output" if _is_sized_by_outputs(op, entry) else "input"
        sizes = entry[f"{side}_sizes"]
        dtypes = entry.get(f"{side}_dtypes")

        shape = None
        dtype = ""
        if sizes and op not in ("barrier", "coalesced"):
            shape = _shape(sizes)
            if dtypes:
                dtype = checked_text(dtypes[0])
        return Call(
            op=op,
            shape=shape,
            dtype=_DTYPES.get(dtype, dtype.lower()) or None,
            stack=tuple(map(self._frame, entry.get("frames", ())[:MAX_FRAMES])),
            in_backward=checked_text(entry.get("thread_name", "")).startswith("pt_autograd"),
        )

    def _frame(self, recorded: dict[str, Any]) -> Frame:
        frame = self._frames_by_id.get(id(recorded))
        if frame is None:
            file = checked_text(recorded["filename"])
            frame = Frame(file, checked_number(recorded["line"]), checked_text(recorded["name"]))
            self._frames_by_id[id(recorded)] = frame
        return frame


def _is_sized_by_outputs(op: str, entry: Entry) -> bool:
    """Whether a call's size is that of its outputs.

    A hook records a call's arguments as they are (torch 2.15, 2.16), so a receive has no input. And nccl2 gathers
    inputs of unequal sizes, where only the outputs must agree.
    """
    inputs = entry["input_sizes"]
    outputs = entry.get("output_sizes")
    if not outputs:
        return False
    if op == "recv":
        return not inputs
    if op == "all_gather" and len(inputs) == 1:
        return len({_shape([size]) for size in outputs}) > 1
    return False


def _shape(sizes: list[list[int]]) -> tuple[int, ...]:
    """Return the shape of one tensor, or that of several as one flat tensor."""
    shapes = [tuple(map(checked_number, size[:_MAX_DIMENSIONS])) for size in sizes]
    if len(shapes) == 1:
        return shapes[0]
    elements = sum(math.prod(shape) for shape in shapes)
    return (checked_number(elements),)
