"""ProcessGroupNCCL's watchdog, from torch 1.9 on. `Rank N` in its lines counts within a group: `member` here."""

import dataclasses
import re
from collections.abc import Iterator

from whyhang.knowledge.reasons import CUDA_ERROR
from whyhang.model import Frame
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule

_TAG = (
    r"\[(?:PG (?:ID )?<pg> (?:PG GUID (?P<guid>\w{1,64}?) )?(?:\((?P<name>[^()]{0,64})\) )?)?"
    r"Rank <member>\] "
)
# The tag of a single operation. From torch 2.14 on it names the group too.
_WORK_TAG = r"\[(?:PG GUID (?P<guid>\w{1,64}?) (?:\((?P<name>[^()]{0,64})\) )?)?Rank <member>\] "
_COUNTS = (
    r"[Ll]ast enqueued (?:NCCL )?work: <enqueued>,(?: last started work: <started>[^,]{0,40},)?"
    r" last completed (?:NCCL )?work: <completed>"
)
_WORK = (
    r"Work(?:NCCL)?\((?:SeqNum=<seq>, )?OpType=(?P<op>\w{1,40})"
    r"(?:, TensorShape=\[{0,2}(?P<shape>[\d,\s]{0,80})\]{0,2})?(?:, NumelIn=<numel>, NumelOut=\d{1,20})?"
    r"(?:, Timeout\(ms\)=<timeout_ms>)?"
)
_ENDED = "(?:Process group|NCCL) watchdog thread terminated"
_FRAME = re.compile(r"#\d{1,3}\s+([\w<>.]{1,100})\s+from\s+(\S{1,300}):(\d{1,7})", re.ASCII)
_OWN_HEADER = re.compile(r"\.cpp:\d{1,6}\]\s*\[(?:PG\s*GUID[^\]]{1,140})?Rank\s*\d{1,6}\]\s*Watchdog")


class Watchdog(LogParser):
    cues = ("watchdog", "WorkNCCL(", "dump signal", "last enqueued", "heartbeat monitor",
            "failed collective", "remote error detected", "not acquire GIL")  # fmt: skip
    rules = (
        rule("timeout", rf"(?:{_WORK_TAG})?(?:Watchdog c|C)aught collective operation timeout: {_WORK}"),
        rule("timeout", rf"{_TAG}Work {_WORK}\) timed out in blocking wait"),
        rule("cuda_error", rf"{_TAG}{_ENDED} with exception: (?P<message>{CUDA_ERROR})"),
        rule(
            "counters",
            rf"{_TAG}(?:Timeout at NCCL work|Exception \(either[^)]{{0,40}}\) detected by watchdog at work"
            rf"|failure detected by watchdog at work sequence id): <seq>(?:,| PG status:) {_COUNTS}",
        ),
        rule("group", _TAG + _ENDED),
        # Its counters are those of the default group, whichever group timed out.
        rule(
            "dump_signal",
            rf"{_TAG}Received a (?:dump signal|global (?:timeout|dump signal))"
            rf"(?P<own>[^.]{{0,40}}this local rank)?[^.]{{0,160}}\.(?: {_COUNTS})?",
        ),
        rule("dump_signal", rf"{_TAG}Observed flight recorder dump signal"),
        rule(
            "watchdog_stuck",
            rf"{_TAG}(?:Heartbeat monitor timed out|ProcessGroupNCCL's watchdog got stuck for <seconds>)",
        ),
        # Any error of an operation is signalled, a time-out too. The source counts within the group.
        rule("remote_error", rf"{_TAG}remote error detected from rank: <source>"),
        rule("gil_held", r"Could not acquire GIL within"),
        rule(
            "collective_stack",
            r"Stack trace of the failed collective:(?P<frames>(?: #\d{1,3} \S{1,100}\sfrom\s\S{1,300}){1,99})",
        ),
    )

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for seen in passage.find(self.rules):
            if seen.kind == "timeout" and "pg" in seen.values:  # A blocking wait's line names its group itself.
                yield dataclasses.replace(seen, kind="group")
            elif seen.kind == "timeout" and not _OWN_HEADER.search(passage.around(seen, 400, 0)[0][-400:]):
                seen.values["repeat"] = "yes"
            elif seen.kind == "collective_stack":
                frames = _FRAME.findall(seen.values.pop("frames"))
                seen.stack = tuple(Frame(file, int(line), function) for function, file, line in frames)
            yield seen
