"""NCCL's own lines (NCCL_DEBUG)."""

import math
import re
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from whyhang.model import Evidence, Gap
from whyhang.model.text import as_text
from whyhang.readers.logs.call_lines import MAX_COMMUNICATORS, OPERATIONS, RECENT_CALLS, CallLines, Run, call_entry
from whyhang.readers.logs.lines import LIKELY_START, LineOrigin, split_lines
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule

_REASON = r"(?P<reason>[A-Z][a-z]{1,20}(?:\x20[a-z]{1,20}\b){0,4})"
_PEER = r"(?P<peer>[\w.:%-]{1,80})"
_HARMLESS = r"libibverbs|[Pp]lugin|libnccl-|No device found|dlvsym|closed by localRank|NET/OFI|NUMA auto|Missing"
# From aws-ofi-nccl 1.4 to 1.21. After its other warnings, NCCL goes on with another network.
_OFI_FAILS = (
    r"(?:Request|Remote write)[^\n]{0,80}completed with error|Couldn't (?:open|allocate|enable|bind|register)"
    r"|Unable to (?:insert|register|post|issue|send|bind|allocate|retrieve completion)"
)
_ALSO_AT_INFO = ("nccl_verbs", "nccl_nvls", "nccl_cuda")
"""Failures that NCCL reports at INFO where it goes on, and at WARN where it gives up.

It retries ibv_modify_qp from 2.24.3 (`ibvwrap.cc`), goes on without NVLS in 2.27.3 to 2.28.9 (`nvls.cc`), and ignores
some CUDA errors (`CUDACHECKIGNORE` in `checks.h`).
"""
_LEVEL = re.compile(r"NCCL\s{0,9}(INFO|WARN)")
_GOES_ON = re.compile(r"Proceeding\s{0,9}without|,\s{0,9}retrying\s{0,9}\d")
_MESSAGE_CHARACTERS = 400


@dataclass
class _Communicator:
    last: LogMatch
    values: dict[str, str] = field(default_factory=dict)
    issued: int = 0
    counted: bool = True
    recent: deque[tuple[bytes, int]] = field(default_factory=lambda: deque(maxlen=RECENT_CALLS))

    def add(self, run: Run, last: LogMatch) -> None:
        if not self.issued and "from_start" not in self.values:
            self.issued = run.first_number
            self.values |= {"size": last.values["size"]} if "size" in last.values else {}
        self.counted = self.counted and run.counted and run.first_number == self.issued
        self.last, self.issued = last, self.issued + run.calls
        self.recent.extend(run.recent)


class Nccl(LogParser):
    cues = ("opCount", "rank nranks", "Init COMPLETE", "via P2P/IPC", "via P2P/CUMEM", "via P2P/direct",
            "via SHM", "via direct", "via NET", "Bootstrap Using",
            "Socket Using", "NET Using", "retrying", "NCCL WARN", "CCL version", "NCCL error", "Last error",
            "ncclSystemError", "Got completion", "NET/OFI", "Duplicate GPU", "RLIMIT_MEMLOCK")  # fmt: skip
    rules = (
        rule(
            "comm",
            r"comm (?P<comm>0x[0-9a-f]{1,16}) rank <member> nr[a-z]{3,5} <size>(?: cudaDev \d{1,3}"
            r"(?: nvmlDev \d{1,3})?(?: busId (?P<bus>[0-9a-f]{1,12}))?"
            r"(?:(?:[^-]|-\d){0,120}?commId (?P<id>0x[0-9a-f]{1,16}))?(?:[^-]|-\d){0,160}"
            r"- (?P<state>Init START|Init COMPLETE|Destroy COMPLETE|Abort COMPLETE))?",
        ),
        rule(
            "call",
            rf"INFO (?P<op>{OPERATIONS}): "
            r"opCount (?P<number>[0-9a-f]{1,16}) "
            r"sendbuff[^:]{1,100}?count <count> datatype <datatype> op \d{1,10} root \d{1,6} "
            r"comm (?P<comm>0x[0-9a-f]{1,16})(?: \[nranks=<size>)?",
        ),
        rule("link", r"via (?P<via>P2P|SHM|direct shared memory|NET/IB|NET/Socket)"),
        rule("link", r"INFO (?:Bootstrap|NET/Socket|NET) : Using"),
        rule("version", r"[NR]CCL version (?:: )?(?P<nccl>\d{1,2}\.\d{1,3}\.\d{1,3})"),
        rule(
            "ib_completion",
            rf"Got completion (?:from peer {_PEER}(?:<\d{{1,5}}>)? )?with (?:error |status=\D{{0,30}})<code>",
        ),
        rule(
            "ib_event",
            r"Got (?:non-fatal )?async (?:error )?event[^:]{0,40}: (?P<what>port error|[\w\s]{0,20}catastrophic error"
            r"|[\w\s]{0,20}fatal)",
        ),
        # NCCL 2.23 on. An error of a queue can follow a peer's, so only the device's own points at this host.
        rule("ib_event", r"async (?P<what>fatal event): "),
        rule("ib_queue", r"async fatal event on (?:CQ|QP)"),
        rule("nccl_connect", rf"[Cc]onnect to {_PEER}<\d{{1,5}}> failed : {_REASON}"),
        rule("nccl_connect", rf"[Cc]onnect (?:to {_PEER}<\d{{1,5}}> )?returned {_REASON}, exceeded"),
        rule("nccl_connect", rf"Connect to {_PEER}<\d{{1,5}}> returned \d{{1,3}}\({_REASON}"),
        rule("nccl_connect", rf"Call to connect (?:timeout|failed) : {_REASON}"),
        rule("nccl_retry", rf"connect (?:to {_PEER}<\d{{1,5}}> )?returned {_REASON}, retrying"),
        rule("nccl_rank_twice", r"ranks has already checked in"),
        rule("nccl_warning", rf"NCCL WARN(?![^\n]{{0,80}}(?:{_HARMLESS}))"),
        rule("nccl_interface", r"no socket interface found"),
        rule(
            "nccl_shm", r"posix_fallocate failed|Error while creating shared memory segment|failed to extend /dev/shm"
        ),
        rule("nccl_memlock", r"Call to ibv_(?:reg_mr|create_qp|create_cq)\w{0,8} failed"),
        rule("nccl_verbs", r"Call to ibv_modify_qp failed"),
        rule("nccl_duplicate", r"Duplicate GPU detected|Multiple [Rr]anks (?:detected|are) using the same GPU"),
        rule("nccl_shm_missing", r"Error while attaching to shared memory segment"),
        rule("nccl_nvls", r"Failed to bind NVLink SHARP"),
        rule("nccl_mismatch", r"Mismatched collective detected|collective mismatch error|[Mm]essage truncated : rec"),
        rule("nccl_fabric", rf"NET/OFI (?:{_OFI_FAILS})"),
        rule("nccl_ipc", r"(?:hip|cuda)Ipc(?:Get|Open)MemHandle failed|failed to open CUDA IPC handle"),
        rule("nccl_cuda", r"(?:Cuda|HIP) failure:? (?:\d{1,4} )?'(?P<reason>[^']{1,80})'"),
        rule("nccl_cuda", r"Failed to CUDA (?:[cm]alloc|host alloc)"),
        rule("rccl_setting", r'Missing "(?P<setting>iommu=pt|HSA_\w{1,40}=1)"'),
        rule("memlock_low", r"RLIMIT_MEMLOCK is <limit> bytes"),
        rule("nccl_last", r"Last error:"),
        rule("peer_gone", rf"Connection closed by remote peer {_PEER}"),
        rule("peer_gone", r"remote process exited or there was a network error|Call to recv[^\n]{0,80}reset by peer"),
        rule("peer_gone", rf"Call to (?:recv from|send to) {_PEER}<\d{{1,5}}> failed"),
    )

    def __init__(self) -> None:
        self._communicators: OrderedDict[tuple[LineOrigin, str], _Communicator] = OrderedDict()
        self._sifted: dict[LineOrigin, CallLines] = {}
        self._order = 0
        self._has_dropped = False

    def sift(self, block: bytes, line: int, unlabelled: LineOrigin) -> bytes:
        if unlabelled not in self._sifted:
            self._catch_up("", math.inf)
            self._sifted = {unlabelled: CallLines()}
        return self._sifted[unlabelled].sift(block, line)

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for seen in passage.find(self.rules):
            self._order = seen.order
            if seen.kind in _ALSO_AT_INFO and _is_survived(passage, seen):
                continue
            if seen.kind in ("comm", "call"):
                self._catch_up(seen.quote.file, seen.quote.line)
                self._note(seen)
            elif seen.kind == "nccl_last":
                yield from _last_error(passage, seen)
            elif seen.kind == "nccl_cuda":  # It gives no reason where an allocation fails.
                seen.values["message"] = f"CUDA error: {seen.values.setdefault('reason', 'out of memory')}"
                yield seen
            else:
                seen.origin = LineOrigin(seen.origin.file) if seen.kind in ("link", "version") else seen.origin
                yield seen

    def _catch_up(self, file: str, line: float) -> None:
        """With the calls that were sifted out before this line."""
        for unlabelled, sifted in self._sifted.items():
            for run in sifted.runs_before(line if file == unlabelled.file else math.inf):
                text = as_text(run.last[0].rpartition(b"\n")[2] + run.last[1])
                lines = list(split_lines(text, run.recent[-1][1], unlabelled))
                for seen in Passage(lines, len(lines), self._order).find(self.rules):
                    if seen.kind == "call":
                        self._communicator(seen).add(run, seen)

    def _communicator(self, seen: LogMatch) -> _Communicator:
        """Past the limit, the one that has been quiet for longest is forgotten."""
        key = (seen.origin, seen.values["comm"])
        comm = self._communicators.setdefault(key, _Communicator(seen))
        self._communicators.move_to_end(key)
        if len(self._communicators) > MAX_COMMUNICATORS:
            self._communicators.popitem(last=False)
            self._has_dropped = True
        return comm

    def _note(self, seen: LogMatch) -> None:
        comm, values = self._communicator(seen), seen.values
        if seen.kind == "call":
            call = call_entry(*(values[name].encode() for name in ("op", "count", "datatype")))
            comm.add(Run(int(values["number"].replace(" ", ""), 16), 1, recent=deque([(call, seen.quote.line)])), seen)
            return
        if state := values.pop("state", "").replace(" ", "").lower():
            comm.values["state"] = state
        if state.startswith("init"):
            comm.issued, comm.values["from_start"] = 0, "yes"
            comm.recent.clear()
        if state and not comm.recent:
            comm.last = seen
        comm.values |= values

    def finish(self) -> Iterator[LogMatch]:
        self._catch_up("", math.inf)
        for comm in self._communicators.values():
            if comm.recent:
                recent = " ".join(f"{as_text(call)}:{line}" for call, line in comm.recent)
                comm.values |= {"issued": str(comm.issued), "recent": recent}
                comm.recent.clear()
                comm.values |= {"counted": "yes"} if comm.counted and comm.issued > 1 else {}
            yield LogMatch("comm", comm.values, comm.last.origin, comm.last.quote, comm.last.order)

    def amend(self, evidence: Evidence) -> Evidence:
        gap = Gap("NCCL's early lines", f"only the last {MAX_COMMUNICATORS:,} communicators are kept")
        return replace(evidence, gaps=(*evidence.gaps, *[gap] * self._has_dropped))


def _is_survived(passage: Passage, failure: LogMatch) -> bool:
    """Whether NCCL went on after it. Torch's "Last error" repeats a warning without its level."""
    before, after = passage.around(failure, _MESSAGE_CHARACTERS, _MESSAGE_CHARACTERS)
    if levels := _LEVEL.findall(before):
        return bool(levels[-1] == "INFO")
    return bool(_GOES_ON.search(after))


def _last_error(passage: Passage, heading: LogMatch) -> Iterator[LogMatch]:
    """Torch prints NCCL's latest warning under this heading, or nothing."""
    start, end = passage.after(heading)
    text = passage.text[start:end]
    if text and not LIKELY_START.match(text):
        yield passage.log_match("nccl_last", {"reason": text[:200]}, start, end)
