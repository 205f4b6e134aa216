"""The table of distinct calls in a Flight Recorder dump, in `torch.distributed`'s words."""

import functools
import math
import operator
import re
from typing import Any

from whyhang.model import Call, Frame
from whyhang.model.history import MAX_CALLS
from whyhang.model.text import valid

Entry = dict[str, Any]

MAX_FRAMES = 200
MAX_TEXT = 1000
_MAX_DIMENSIONS = 64
_MAX_LOOKALIKES = 16
_OPS = (
    ("barrier", "barrier"),  # NCCL's is "all_reduce_barrier".
    ("reducescatter", "reduce_scatter"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("alltoall", "all_to_all"),
    *((op, op) for op in ("broadcast", "reduce", "gather", "scatter", "send", "recv")),
)
_DTYPES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "Byte": "uint8", "Char": "int8", "Short": "int16",
    "Int": "int32", "Long": "int64", "ComplexHalf": "complex32", "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}  # fmt: skip
_END_OF_A_BATCH = re.compile(r"[A-Z_]+_coalesced")
"""From torch 2.8, as in ALLGATHER_coalesced. Those in lower case are whole calls."""
_PEER = re.compile(r"\d+ ?(?:->|<-) ?(\d{1,9})$")


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} in place of text")
    return valid(value[:MAX_TEXT])


def number(value: Any) -> int:
    """Torch writes 64-bit integers, and evidence can be saved with nothing larger."""
    whole = operator.index(value)
    if abs(whole) >= 1 << 63:
        raise ValueError("a number is out of range")
    return int(whole)


@functools.lru_cache(maxsize=4096)
def read_title(profiling_name: str) -> tuple[str, str, int | None]:
    """The backend, the operation and, from "nccl:send 0->3", the peer's rank within the group."""
    backend, _, title = text(profiling_name).rpartition(":")
    word = title.partition(" ")[0]
    if _END_OF_A_BATCH.fullmatch(word):
        return backend, "coalesced", None
    bare = word.replace("_", "").lower()
    op = next((op for mark, op in _OPS if mark in bare), word.strip("_") or "collective")
    peer = _PEER.search(title[-40:])
    return backend, op, int(peer[1]) if peer else None


class CallTable:
    def __init__(self) -> None:
        self._places: dict[Call, int] = {}
        self._lookalikes: dict[tuple[Any, ...], list[tuple[Any, Any, Any, Any, int]]] = {}
        self._frames: dict[int, Frame] = {}
        self.calls: list[Call] = []

    def places(self, entries: list[Entry]) -> list[int]:
        """Each entry's place in `calls`.

        This loop is most of the time that is not parsing. A pickle shares its frames between entries, so comparing
        two lists of them compares pointers, which is several times quicker than building a key from them.
        """
        places: list[int] = []
        lookalikes = self._lookalikes
        for entry in entries:
            sizes, dtypes, frames = entry["input_sizes"], entry.get("input_dtypes"), entry.get("frames", ())
            outputs = entry.get("output_sizes")
            key = (entry["profiling_name"], entry.get("thread_name"), len(frames), *(sizes[0] if sizes else ()))
            for seen in lookalikes.get(key, ()):
                if seen[0] == frames and seen[1] == sizes and seen[2] == dtypes and seen[3] == outputs:
                    places.append(seen[4])
                    break
            else:
                places.append(self.place(entry))
                similar = lookalikes.setdefault(key, [])
                similar.insert(0, (frames, sizes, dtypes, outputs, places[-1]))
                del similar[_MAX_LOOKALIKES:]
        return places

    def place(self, entry: Entry) -> int:
        call = self.read(entry)
        place = self._places.setdefault(call, len(self.calls))
        if place == len(self.calls):
            self.calls.append(call)
        return place

    @property
    def room(self) -> int:
        return MAX_CALLS - len(self.calls)

    def read(self, entry: Entry) -> Call:
        op = read_title(entry["profiling_name"])[1]
        side = "output" if _is_sized_by_outputs(op, entry) else "input"
        sizes = entry[f"{side}_sizes"]
        dtypes = entry.get(f"{side}_dtypes")
        has_data = bool(sizes) and op not in ("barrier", "coalesced")
        shape, dtype = _shape(sizes) if has_data else None, text(dtypes[0]) if has_data and dtypes else ""
        stack = tuple(map(self._frame, entry.get("frames", ())[:MAX_FRAMES]))
        in_backward = text(entry.get("thread_name", "")).startswith("pt_autograd")
        return Call(op, shape, _DTYPES.get(dtype, dtype.lower()) or None, stack, in_backward)

    def _frame(self, frame: dict[str, Any]) -> Frame:
        known = self._frames.get(id(frame))
        if known is None:
            known = self._frames[id(frame)] = Frame(text(frame["filename"]), number(frame["line"]), text(frame["name"]))
        return known


def _is_sized_by_outputs(op: str, entry: Entry) -> bool:
    """A hook records a call's arguments as they are (torch 2.15, 2.16).

    So a receive has no input. And nccl2 gathers inputs of unequal sizes, where only the outputs must agree.
    """
    inputs = entry["input_sizes"]
    outputs = entry.get("output_sizes")
    if not outputs:
        return False
    if op == "recv":
        return not inputs
    return op == "all_gather" and len(inputs) == 1 and len({_shape([size]) for size in outputs}) > 1


def _shape(sizes: list[list[int]]) -> tuple[int, ...]:
    shapes = [tuple(map(number, size[:_MAX_DIMENSIONS])) for size in sizes]
    return shapes[0] if len(shapes) == 1 else (number(sum(map(math.prod, shapes))),)
