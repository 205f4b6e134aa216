"""What a dying process prints in place of a traceback, or before one. `knowledge/reasons.py` says what it means."""

from collections.abc import Iterator

from whyhang.knowledge.errors import role_of
from whyhang.model import Error
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule

_BEGINNINGS = (
    r"error: (?:unrecognized arguments|the following arguments are required|argument -|ambiguous option)",
    r"Error: No such option",
    r"python[\d.]{0,5}: (?:No module named|can't open file)",
    r"error while loading shared libraries",
    r"symbol lookup error",
    r"Could not load library libcudnn",
    r"Assertion [`'][^\n]{1,300}?[`'] failed",
    r"Memory access fault by GPU",
    r"HW Exception by GPU",
    r"HSA_STATUS_ERROR_(?:MEMORY|EXCEPTION|ILLEGAL|OUT_OF_RESOURCES)",
    r"Unexpected (?:bus error|segmentation fault) encountered in worker",
    r"double free or corruption",
    r"(?:free|malloc|munmap_chunk)\(\): (?:invalid|double|corrupted|unaligned|memory corr)",
    r"corrupted (?:size vs|double-linked)",
    r"libgomp: Thread creation failed",
    r"OMP: Error #",
    r"LLVM ERROR:",
    r"involving a call to the fork\(\)",
)


class LastWords(LogParser):
    cues = (
        "unrecognized arguments", "arguments are required", "error: argument", "ambiguous option", "No such option",
        "No module named", "can't open file", "shared libraries", "symbol lookup", "not load library", "Assertion",
        "fault by GPU", "Exception by GPU", "HSA_STATUS_ERROR", "encountered in worker", "double free",
        "corrupted size", "corrupted double", "free(): invalid", "malloc():", "munmap_chunk", "creation failed",
        "OMP: Error", "LLVM ERROR",
        "involving a call", "terminate called", "what(): NCCL", "what(): [PG", "what(): [Rank", "what(): CUDA",
    )  # fmt: skip
    rules = (
        *(rule("last_words", rf"(?P<message>{beginning}[^\n]{{0,200}})") for beginning in _BEGINNINGS),
        rule("uncaught", r"what\(\):(?: what\(\):){0,8} (?P<message>[^\n]{8,400})"),
    )

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for seen in passage.find(self.rules):
            # C++ ends a process in the same way for a time-out or a lost peer, and those have readers of their own.
            role = (
                "own" if seen.kind == "last_words" else role_of(Error("RuntimeError", seen.values["message"], "fatal"))
            )
            if role in ("own", "nccl"):
                seen.kind, seen.role = ("last_words", "") if role == "own" else ("error", role)
                seen.values["type"] = ""
                yield seen
